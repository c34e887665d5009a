"""Smaller models: pruning, quantisation and distillation, around any task."""
