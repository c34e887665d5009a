"""Roles, and the processes that play them."""
