task:
  kind: tabular
  label: amount
  weight: null
  classes: null
  deep: []
  wide:
  - kind: numeric
    key: count
    width: 1
    default_value: null
    mean: 1.5652173913
    std: 1.09648001851
    flag_missing: false
    normalizer_fn: null
  - kind: vocabulary
    key: three
    vocabulary:
    - a
    - b
    - c
    default_value: -1
    num_oov_buckets: 0
  - kind: vocabulary
    key: two
    vocabulary:
    - no
    - yes
    default_value: -1
    num_oov_buckets: 0
  hidden_units:
  - 256
  - 128
  activation: relu
  dropout: 0.3
  batch_norm: false
  sparse: false
  label_dimension: 1
  label_mean: 1.82608695652
  label_std: 1.14785902456
  knots: null
  model: linear
  objective: null
  types: null
  layout:
  - count
  - two
  - three
  - amount
  rows: 23
  reading: {}
  fitted_for: f2d53cae34603b9f14311f2ff5592fe3
data:
  train:
    path: /runs/data/table.csv
    split:
    - 0
    - 0.8
  eval:
    path: /runs/data/table.csv
    split:
    - 0.8
    - 1
  test: /runs/data/table.csv
train:
  batch_size: 16
  max_steps: 3
  max_epochs: null
  max_secs: null
  optimizer:
    name: adamw
    lr: 0.1
    weight_decay: 0.1
    momentum: null
    nesterov: null
    betas: null
    alpha: null
    eps: null
    initial_accumulator_value: null
    fused: true
    lr_factors: null
    muon_limit: null
  schedule:
    name: cosine
    unit: steps
    warmup_steps: 0
    warmup_epochs: 0.0
    warmup_fraction: 0.05
    warmup_start: null
    period: null
    final_factor: 0.0
    milestones: []
    factor: 0.1
    levels: []
    patience: 2
  schedule_steps: null
  clip_norm: null
  clip_value: null
  ema_decay: null
  ema_warmup: true
  precision: fp32
  compile: false
  sync_bn: false
  on_non_finite: stop
  pretrain_weights: null
  pretrain_ignore: []
  resume: null
  freeze_last_steps: 0
  hooks: []
eval:
  name: eval
  batch_size: 1024
  threads: null
  memory_limit: null
  steps: null
  start_delay_secs: 0.0
  throttle_secs: 0.0
  when: inline
  gradients: false
  weights: auto
  precision: fp32
  compile: false
  device: null
  latest_only: false
  max_backlog: null
  on_backlog: pause
  max_attempts: 3
  max_secs: null
  timeout_secs: 3600.0
  keep_best: null
  early_stopping: null
  plateau_metric: null
  save_predictions: false
  save_prediction_only: false
  pictures: 4
  per_example_limit: 1000000
  cache_limit: null
  exporters: []
  hooks: []
run:
  threads: 1
  memory_limit: null
  seed: 0
  device: cpu
  deterministic: false
  save_checkpoints_steps: 1
  save_checkpoints_secs: null
  save_checkpoints_epochs: null
  keep_checkpoint_max: 1
  keep_checkpoint_every_n_steps: null
  keep_checkpoint_every_n_hours: null
  save_frozen_once: null
  save_summary_steps: 100
  log_step_count_steps: 100
  vdl_log_dir: null
  probe_examples: 1
  on_mismatch: fail
  train_distribute: ddp
  eval_distribute: null
  join_timeout_secs: 180.0
  peer_timeout_secs: 60.0
  remote_cluster: null
  remote_trainers: 1
  remote_resources: null
defaults:
  edition: 2
  recipe:
    max_epochs: 10
    batch_size: 16
    eval_batch_size: 1024
    in_pairs: false
    optimizer:
      name: adamw
      lr: 0.03
      weight_decay: 0.1
      fused: true
    schedule:
      name: cosine
      warmup_fraction: 0.05
  task: {}
