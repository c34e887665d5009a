"""Experiment trackers. A process beside the trainer reads the run directory, and sends what the tracker lacks."""
