# For examples/bccd.yaml, once it is trained. The pyramid and the head are small already.
slim:
  prune: {ratio: 0.4, criterion: fpgm, layers: [net.backbone.body], round_to: 8}
train: {max_steps: 300}
