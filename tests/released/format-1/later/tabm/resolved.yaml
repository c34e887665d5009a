task:
  kind: tabular
  label: three
  weight: null
  classes:
  - a
  - b
  - c
  deep:
  - kind: numeric
    key: amount
    width: 1
    default_value: null
    mean: 2.0
    std: 1.5
    flag_missing: false
    normalizer_fn: null
  - kind: numeric
    key: count
    width: 1
    default_value: null
    mean: 2.0
    std: 1.0
    flag_missing: false
    normalizer_fn: null
  - kind: indicator
    source:
      kind: vocabulary
      key: two
      vocabulary:
      - no
      - yes
      default_value: -1
      num_oov_buckets: 0
  wide: []
  hidden_units:
  - 4
  activation: relu
  dropout: 0.1
  batch_norm: false
  sparse: false
  label_dimension: 1
  label_mean: 0.0
  label_std: 1.0
  knots:
    amount:
    - 0.0
    - 2.0
    - 3.5
    count:
    - 0.0
    - 2.0
    - 3.0
  model: tabm
  objective: null
  types: null
  layout:
  - count
  - two
  - three
  - amount
  rows: 23
  reading: {}
  fitted_for: 7fb3d4f0a08273c97826789c10e5ea55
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
train:
  batch_size: 32
  max_steps: 2
  max_epochs: null
  max_secs: null
  optimizer:
    name: muon_adamw
    lr: 0.006
    weight_decay: 0.02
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
    name: constant
    unit: steps
    warmup_steps: 5
    warmup_epochs: 0.0
    warmup_fraction: 0.0
    warmup_start: null
    period: null
    final_factor: 0.0
    milestones: []
    factor: 0.1
    levels: []
    patience: 2
  schedule_steps: 4
  clip_norm: null
  clip_value: null
  ema_decay: 0.99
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
  pictures: 0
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
  save_checkpoints_steps: 2
  save_checkpoints_secs: null
  save_checkpoints_epochs: null
  keep_checkpoint_max: 5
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
    max_epochs: 2600
    batch_size: 32
    eval_batch_size: 1024
    in_pairs: false
    optimizer:
      name: muon_adamw
      lr: 0.006
      weight_decay: 0.02
      fused: true
    schedule:
      name: constant
      warmup_steps: 5
    save_checkpoints_epochs: 50
    early_stopping:
      metric: loss
      patience: 8
    ema_decay: 0.99
  task:
    model: tabm
    hidden_units:
    - 128
    - 128
    - 128
    dropout: 0.1
