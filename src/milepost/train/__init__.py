"""Training: the step, the loop, saving and resuming."""
