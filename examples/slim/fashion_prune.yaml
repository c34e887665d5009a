# After `milepost train examples/fashion_mnist.yaml`:
#   milepost train examples/fashion_mnist.yaml --slim_config examples/slim/fashion_prune.yaml
slim:
  prune: {ratio: 0.35, criterion: l1, round_to: 8}
train: {max_epochs: 2, optimizer: {lr: 1e-3}}
