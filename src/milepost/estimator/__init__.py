"""The entry points, which wire training, evaluation and export together."""
