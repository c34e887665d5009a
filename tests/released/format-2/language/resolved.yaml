task:
  kind: language
  model: /runs/chat
  lora:
    rank: 1
    alpha: null
    dropout: 0.0
    targets: null
  base_dtype: fp32
  activation_checkpointing: false
  architecture: '{"architectures": ["LlamaForCausalLM"], "output_hidden_states": false, "return_dict": true, "dtype": "float32", "chunk_size_feed_forward": 0, "is_encoder_decoder": false, "id2label": {"0": "LABEL_0", "1": "LABEL_1"}, "label2id": {"LABEL_0": 0, "LABEL_1": 1}, "problem_type": null, "vocab_size": 304, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "hidden_act": "silu", "max_position_embeddings": 96, "initializer_range": 0.2, "rms_norm_eps": 1e-06, "use_cache": true, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1, "pretraining_tp": 1, "tie_word_embeddings": true, "rope_parameters": {"rope_theta": 10000.0, "rope_type": "default"}, "attention_bias": false, "attention_dropout": 0.0, "mlp_bias": false, "head_dim": 16, "model_type": "llama", "output_attentions": false}'
  tokenizer: 
    eJy9mOl3E1Uchv8VjEtdIkJYmtYFRXFFxX1pakzTSR1IMjGTFEqtB0RlB9lBtgCyg+ygrOfkTv8v7/vcSZtEjufwwX7g5LmT5H1uJr/70nY8EdZy1Vqif1a5XiwmZyW88rBdzLW0PAzKFhPjmcSoVw39oJxJ9GcSc2fPySSSmUStWi/nczV3mTdnEpXc8LBfHpm+YNfecLYWrPDKob06YLP8YQtz7HP5oFzzyjVCX7LvfIXY0L6/6GVXBlW9rpArhp69WgxrVb/SdqHafaEcVEu5or/aa39bWPHyfq5or9jdehPJln5ut95+6hnUp7r1fAczuIF53Ruoh151Bv3zu/25MPTtTSjP5E1Y8K9vYSyseaX/fweD7a+rtp2equeOSnzZbrQ2VvHY3OKxmrfUG/WK7M4eq6x9dcFflQ0rubzX5rL7KWWDQiH0amEstFft95uteiPeqqm7YHVBWLMpQd4Lw+CRfXFwl661i4f5hr18MPzoH+zhov/4XCVrKXZbli0hf7gaVIJ6bfqe18sr3D2fvqSZ8Mt1OwDZsD6kCYi3NP0SWxd2L0yHfU2h47mC9mRj2+7GkP2MWbsoDuXy7df9ETsGXrbkVUe89rs3GuRzQ+4TxMVIYcYtRXtNVQZl0jq/HOyOw8RRm55shv4x+7jQPmYy9l+iv9fi4/YxbR+fsI999vFJaeR8SiBhj0CupwXyPCNQ/LMCBT8nUHJSoNznBQqeLVDyC9qykucIlDxXoOSUQMnzBEqeL1DyAoGSFwqU3CtQclqg5D59fiX3C5T8ooD7I1DyywIlc7OUvEig5FcFSn5NoOTFAiW/rvuo5DcESl4iUPKbAiW/JVDy2wIlvyNQ8rsCJb8nUPJSgZLf11ei5A8ESv5QoORlAiV/JFDyxwIlfyJQ8qcCJX8mUPLnAiV/oS9ZyV8KlPyVQMlfC5Q8IJjvJiEjVvigQOHfCBSeFSj8W4HCcxobhWtKe/nfVKBw9V6vwnXwehVeEChZPxf0Kvk7gZJ9gZKXC5Ss45FWsk5wWsklgZJ1RNNKDgRKVvGmlfy9QMlql7SSdZzSStZZTyu5rtFW8qhAySsFStbp7VPymEDJqwVKHhco+QeBkicESv5RoOTmMU6LspvHQaU3T4DKb/4BytA8CcrRPAXK0jwNytM8A8rUPAvK1TwHYjvPkcR2AcT2J4jtEojtMojtCojtKojtGojtOojtBojtJuce2y0Q218gtr9BbLdBbHdAbHdBbPdAbPdBbA9A2cwaykU2sxaUzfwEymbWgbKZn0HZzC+gbOZXUDazHpTNbABlMxtBbJtoMGybQWxbQGxbQWzbQGzbQWy/gdh2gNh2gth2gdh2CznsZg+IbS+IbR+IbT+I7QCI7XcQ20EQ2yEQ22EQ2xEhBWCOgtgaIDaGlhowDC1FYBhaesAwtDSBYWjpAsPQ0gaGoaUPDENLIxiGlk4wDC2tYBhaesEwtDSDuQhiY35pB8P80g+G+aUhDPNLRxjml5YwzC89YZhfmsIwv3SFYX5pC8P80heG+aUxDPNLZxjml9YwzC+9YZhfmsMwv3SHYX5pD8P80h8R80uDRMwvHRIxv7RIxPzSIxHzS5NEzC9dEml+U3RJtB6ULdoAyhZtBLFtArFtBrFtAbFtBbFtA7FtB7FpflN0SbQDxLYTxLYLxLYbxLYHxLYXxLYPxLYfxHYAxKb5TdEl0UEQ2yEQ22EQ2xEQ21EQWwPEdgzEdhzEdgLEpvlN0SXRSRDbKRDbaRDbGRDbWRDbORDbeRDbBRDbRRCb5jdFl0SXQGyXQWxXQGxXQWzXQGzXQWw3QGw3QWy3QGya3xRdEv0NYrsNYrsDYrsLYrsHYrsPYnsAyja5BpRtci0o26TmN0WXTK4DsTV6YOl6+kH3ayUoXakCSufVQOl8h9L1JEHpeiZA6Ra5y7SJTxptUnQoXdHFUSdBAZQvcEL6pFIFJaw7lHCcLdMnUSN+Zx+bdm9Nu79LOBWt4v68kUrH2tZyntOxDfejSHVquSAObHv5wjjWbYWyyYWgtuI75Itt6IekFG0TNbje52622zqFEzXcO6icngnuFp0zVATdSXEC1zqN+Jlep2AXNM9AHNvHL06t30MGBtxRS/Jj/2BygEd54lWeVRCvSqwq8cpzfx2KV37HyqUkO1YT8WqR8yU73thSFB+y8lqpActCx6rU2k6FZTVe1TtW4x0fMf7EQSso35UUr4utXfhuXW5tSvtpTYzbSanS8ek1k1NzE0fGL2nNSny16KLrrY3m3N8kOm5N2Lntkc5l17PjXR/Sbz2vc9f2lQy53XS+ONcVNjT9/EjH/RyYdg1OTCQm/gFOrjDX
  tokenizer_settings: eJxdjtFqwzAMRX9FGPI2xrJ2IRulPzKKEbWamsayiTQYBP/75LSMMb/I90pHuqujLF7zjdh9gDsQh6N7Alcw/HFNbe75iuqVUplRqXXWDi55gQSRIZEITiTQ1cO6Qnpe8kxQ63ET58xKrKa3GwZaaWxX7R8vgCH4iZgW1JjZlyWnom0XikRRZH1ANtvVliblQLNP+O1n4kmvFqh/+ff693HcD6/7cTcOb8MvFLl8qWe0zEZ9uruOQdpe1Ja0hUgoN3cySzSXNtnXHzVMY9A=
  base: b817847f0b2557860a6c7f91d7888ce3
  context: 96
  width: null
  layers: null
  heads: null
  dropout: null
  new_tokens: 4
  temperature: 0.0
  characters: []
  messages: null
  prompt: null
  completion: null
  text: null
  chat: null
  generate:
  - chrf
  - rouge_l
  records: answers
data:
  train: /runs/pairs.jsonl
  eval: /runs/pairs.jsonl
train:
  batch_size: 8
  max_steps: 2
  max_epochs: null
  max_secs: null
  optimizer:
    name: adamw
    lr: 0.001
    weight_decay: 0.01
    momentum: null
    nesterov: null
    betas: null
    alpha: null
    eps: null
    initial_accumulator_value: null
    fused: true
    lr_factors: null
  schedule:
    name: cosine
    unit: steps
    warmup_steps: 0
    warmup_epochs: 0.0
    warmup_fraction: 0.05
    warmup_start: null
    period: null
    final_factor: 0.1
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
  batch_size: 16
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
  exporters:
  - kind: best
    metric: loss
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
    schedule:
      name: cosine
      warmup_fraction: 0.05
      final_factor: 0.1
    max_epochs: 3
    batch_size: 8
    eval_batch_size: 16
    optimizer:
      name: adamw
      lr: 0.001
      weight_decay: 0.01
      fused: true
