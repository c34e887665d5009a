# 27 trials on the digits: `milepost sweep examples/digits_sweep.yaml`. It needs the `examples` and `sweep` extras.
base: digits.yaml
train: {max_steps: 360, optimizer: adamw}
run: {save_checkpoints_steps: 40}
sweep:
  space:
    train.optimizer.lr: {min: 1e-4, max: 1e-1, log: true}
    train.optimizer.weight_decay: [0, 0.01, 0.1]
    train.batch_size: [16, 32, 64]
  trials: 27
