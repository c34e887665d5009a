"""`watch`: another trainer's checkpoints, pinned into a run and scored by the evaluator. Nothing here needs torch."""
