"""What can be known of a sweep without torch: its record, and the rules that decide by it."""
