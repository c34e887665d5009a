"""Data as a function of seed and position."""
