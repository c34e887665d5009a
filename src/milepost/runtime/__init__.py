"""Devices, memory, generators, signals and the codec."""
