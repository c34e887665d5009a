# Handwritten digits, which come with scikit-learn (the `examples` extra). This is what `make demo` trains.
task: {kind: images}
data:
  train: sklearn:digits/train
  eval: sklearn:digits/test
train: {max_steps: 400}
run: {save_checkpoints_steps: 100}
