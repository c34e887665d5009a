"""Sweeps: many runs of one config, of which the promising ones train on."""
