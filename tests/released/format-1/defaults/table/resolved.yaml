task:
  kind: tabular
  label: late
  weight: null
  classes:
  - '0'
  - '1'
  - NA
  deep:
  - kind: indicator
    source:
      kind: vocabulary
      key: day
      vocabulary:
      - '2024-01-10'
      - '2024-01-11'
      - '2024-01-12'
      - '2024-01-13'
      - '2024-01-14'
      - '2024-01-15'
      - '2024-01-16'
      - '2024-01-17'
      - '2024-01-18'
      - '2024-01-19'
      - '2024-01-20'
      - '2024-01-21'
      - '2024-01-22'
      - '2024-01-23'
      - '2024-01-24'
      - '2024-01-25'
      default_value: -1
      num_oov_buckets: 0
  - kind: numeric
    key: trip_id
    width: 1
    default_value: null
    mean: 30.6808510638
    std: 17.8565279594
    flag_missing: false
    normalizer_fn: null
  wide: []
  hidden_units:
  - 4
  activation: relu
  dropout: 0.0
  batch_norm: false
  sparse: false
  label_dimension: 1
  label_mean: 0.0
  label_std: 1.0
  model: dnn
  objective: null
  types: null
  layout:
  - trip_id
  - day
  - late
  rows: 47
  reading: {}
  fitted_for: 036d5b6a0d764a184a075a881fd4a122
data:
  train:
    path: /runs/table.csv
    split:
    - 0
    - 0.8
  eval:
    path: /runs/table.csv
    split:
    - 0.8
    - 1
train:
  batch_size: 16
  max_steps: 2
  max_epochs: null
  max_secs: null
  optimizer:
    name: adamw
    lr: 0.001
    weight_decay: 0.1
    momentum: null
    nesterov: null
    betas: null
    alpha: null
    eps: null
    initial_accumulator_value: null
    fused: true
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
  schedule_steps: 4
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
  weights: auto
  precision: fp32
  compile: false
  device: null
  latest_only: false
  max_backlog: null
  on_backlog: pause
  max_attempts: 3
  timeout_secs: 3600.0
  keep_best: null
  early_stopping: null
  plateau_metric: null
  save_predictions: false
  save_prediction_only: false
  pictures: 4
  per_example_limit: 1000000
  cache_limit: null
  exporters:
  - kind: best
    metric: accuracy
  hooks: []
run:
  threads: 1
  memory_limit: null
  model_dir: /runs/table
  seed: 0
  device: cpu
  save_checkpoints_steps: 2
  save_checkpoints_secs: null
  save_checkpoints_epochs: null
  keep_checkpoint_max: 5
  keep_checkpoint_every_n_steps: null
  keep_checkpoint_every_n_hours: null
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
