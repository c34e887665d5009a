# For examples/fashion_mnist.yaml, once it is trained.
slim:
  quantize: qat
train: {max_epochs: 1, optimizer: {lr: 1e-4}}
