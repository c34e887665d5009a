task:
  kind: detection
  classes:
  - blue
  - red
  category_ids:
  - 1
  - 2
  num_classes: null
  model: yolo
  architecture: null
  backbone: test_efficientnet
  pretrained: false
  frozen_stages: 0
  strides:
  - 8
  channels: 8
  head_convs: 1
  norm_type: bn
  size: 64
  max_size: null
  stretch: false
  scales: []
  augment:
  - flip
  pixel_range: null
  score_threshold: 0.005
  nms_threshold: 0.6
  max_detections: 100
  metric: coco
  map_type: 11point
  iou_threshold: 0.5
  classwise: false
data:
  train: /runs/data/boxes.json
  eval: /runs/data/boxes.json
train:
  batch_size: 4
  max_steps: 2
  max_epochs: null
  max_secs: null
  optimizer:
    name: muon_adamw
    lr: 0.003
    weight_decay: 0.05
    momentum: null
    nesterov: null
    betas: null
    alpha: null
    eps: null
    initial_accumulator_value: null
    fused: true
    lr_factors: null
    muon_limit: 256
  schedule:
    name: cosine
    unit: steps
    warmup_steps: 0
    warmup_epochs: 0.0
    warmup_fraction: 0.1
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
  batch_size: 4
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
    max_epochs: 12
    batch_size: 4
    eval_batch_size: 4
    optimizer:
      name: muon_adamw
      lr: 0.003
      weight_decay: 0.05
      fused: true
      muon_limit: 256
    schedule:
      name: cosine
      warmup_fraction: 0.1
    ema_decay: 0.99
    in_pairs: true
  task:
    model: yolo
    head_convs: 1
    frozen_stages: 0
    score_threshold: 0.005
    nms_threshold: 0.6
