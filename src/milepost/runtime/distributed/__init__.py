"""Ranks: finding them, joining them, and sharding a model over them."""
