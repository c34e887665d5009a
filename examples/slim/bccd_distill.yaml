# For examples/bccd.yaml, once it is trained: that run is pruned, and teaches what is left of it.
base: bccd_prune.yaml
slim:
  distill: {feature_weight: 2}
