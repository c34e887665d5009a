"""The run directory and the rules over it. Nothing here needs torch."""
