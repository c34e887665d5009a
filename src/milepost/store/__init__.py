"""The run directory: files, checkpoints, results, leases and the rules over them. Nothing here imports torch."""
