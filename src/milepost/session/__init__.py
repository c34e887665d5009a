"""Claiming, restoring, saving, evaluating and ending a run, for any training loop."""
