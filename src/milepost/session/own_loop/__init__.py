"""`Session`: a run's guarantees for a loop that the user writes."""
