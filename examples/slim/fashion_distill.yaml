# For examples/fashion_mnist.yaml, once it is trained: a sixteenth of that model, taught by the whole.
slim:
  prune: {ratio: 0.75}
  distill: {temperature: 2}
train: {max_epochs: 2}
