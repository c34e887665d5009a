"""What a user writes: the task, the specs, hooks and exporters."""
