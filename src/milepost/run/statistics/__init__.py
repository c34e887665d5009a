"""Confidence intervals, ties and comparisons of results."""
