"""Milepost's own loop, for a `Task`: its state, its step, and how ranks share it."""
