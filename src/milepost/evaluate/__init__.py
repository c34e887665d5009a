"""Evaluation: scoring one checkpoint, and working through a run's backlog."""
