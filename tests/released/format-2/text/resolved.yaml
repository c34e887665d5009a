task:
  kind: text
  model: /runs/bert
  lora:
    rank: 1
    alpha: null
    dropout: 0.0
    targets: null
  base_dtype: fp32
  activation_checkpointing: false
  architecture: '{"architectures": ["BertModel"], "output_hidden_states": false, "return_dict": true, "dtype": "float32", "chunk_size_feed_forward": 0, "is_encoder_decoder": false, "id2label": {"0": "LABEL_0", "1": "LABEL_1"}, "label2id": {"LABEL_0": 0, "LABEL_1": 1}, "problem_type": null, "vocab_size": 304, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64, "hidden_act": "gelu", "hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1, "max_position_embeddings": 40, "type_vocab_size": 2, "initializer_range": 0.1, "layer_norm_eps": 1e-12, "pad_token_id": 0, "use_cache": true, "classifier_dropout": null, "is_decoder": false, "add_cross_attention": false, "bos_token_id": null, "eos_token_id": 1, "tie_word_embeddings": true, "model_type": "bert", "output_attentions": false}'
  tokenizer: 
    eJzNmHdzG0UYh78KiGKKgFgplk0JhN4DCdUyQpZW5uCkE3dSwBgx9BZaQgod0TuE3mFGe/le7O/Zk6UTZAaYwcMfHj17uvs9e3vvvpK8Vki6tbhbWDiu3QvD4nEF0264wayjO5Oo7bCwVinsMXESRO1KYaFSmD1zU6VQrBS6ca9dr3X9YS6uFDq1RiNor4wPuLFpVLvRXaaduKOLLitoONjk3qtH7a5pdwk9x115HrGJuz401XuiWOc1a2Fi3NEw6cZBZ+JAPH2gHcWtWhjcZyYvSzqmHtRCd8TN1vSLI/3stN7d9QbqS9N6nsEGTmDz9AR6iYk30L9l2l9LksAtQnsjF2Hrn57CatI1rf9+BkuT58UTuyc2fqtkh91Eu6sdw+R2rHbNVWaPCZmd21ZVd3YzuLeadGp1M+Fy82lVo2YzMd0kE7qj7vlWY7Ni7l1fBaeLkq5LieomSaJp327T6oS1rtnp32dTry9LtpN3+dvarSn7y1nXfD0rser3fJ+132Xu7pk2cx5fccExzj2mYX3D5q5ZogcF8f92gsfM3zF17uy/yJ/1C5BV27jrrq2f/pcBQYPWPKtrx516/Ywl1cr6gh1jEbOM0p8yRucs9fvKaZh61PjnxZ1V8d+v7ZazhNOWnReT34ijTtTrjvddr32XX6zxIfWFoN1z1V5NesvqAtmUxqe41XFzoUO4c5q595qak4ud2JfL7h6rbhAu1+qTx4MV1wpMtWXiFZNMHN8T1WvL2cPzH458aI4e5GzuoegDZdTDae65hkq7HXc3Gt/x7nWbe61U3F9hYc7hCe617F5PdK/z7vUkaeQ8WSDhjECuUwTynCpQ/GkCBZ8uUHJRoNwzBAo+U6DkszRlJW8SKHlWoOSSQMmbBUreIlDyVoGStwmUPCdQclmg5Hndv5IXBEo+W8D6CJR8rkDJLJaStwuUfL5AyRcIlLxDoOQLtY5Kvkig5IsFSr5EoORLBUq+TKDkywVKvkKg5CsFSr5KoOSr9UiUfI1AydcKlLxToOTrBEq+XqDkXQIl7xYo+QaBkm8UKPkmPWQl3yxQ8i0CJd8qUPKiYIuvhIpY4UsChd8mUHhVoPDbBQqvqWwUriqd4xuVQOHqD3MK18abU3hToGR9N5xT8h0CJQcCJd8pULK2R1nJ2sFlJbcEStYWLSs5EihZH75lJd8tULK6S1nJ2k5lJWuvl5XcU2kreY9AyfcIlKzdO6/kVYGS7xMoeU2g5PsFSu4LlPyAQMnDt9gtyh6+DSp9+A6o/OG7oAzD90A5hu+Dsgw/AOUZfgjKNPwIlGv4MYjtE7Yktk9BbJ+D2L4AsR0BsX0JYvsKxPY1iO0bENu3ILbv2PfYvgex/QBi+xHE9hOI7WcQ2y8gtl9BbL+B2H4HZbMP0lxksw+BstmHQdnsI6Bs9lFQNvsYKJt9HJTNPgHKZp8EZbNPgdiepoNh2wtiewbE9iyI7TkQ2/MgthdAbPtAbPtBbC+C2A4I2ez2IIjtEIjtMIjtJRDbyyC2V0Bsr4LYXgOxvQ5ie0NIA7BvgtgGIDaKljZgKVoagaVo6QOWoqUTWIqWXmApWrqBpWjpB5aipSNYipaeYClauoKlaOkLlqKlM9jPQGzUL93BUr/0B0v90iEs9UuPsNQvXcJSv/QJS/3SKSz1S6+w1C/dwlK/9AtL/dIxLPVLz7DUL13DUr/0DUv90jks9UvvsNQv3cNSv/SPlPqlg6TULz0kpX7pIin1Sx9JqV86SUr90ktS1W+JXpI+AcqWPgnKlj4FYnsaxLYXxPYMiO1ZENtzILbnQWyq3xK9JN0HYtsPYnsRxHYAxHYQxHYIxHYYxPYSiO1lEJvqt0QvSV8Fsb0GYnsdxPYGiO1NENsAxPYWiO1tENs7IDbVb4lekr4HYnsfxPYBiO1DENtHILaPQWyfgNg+BbF9BmJT/ZboJekXILYjILYvQWxfgdi+BrF9A2L7FsT2HYjtexCb6rdEL0l/BLH9BGL7GcT2C4jtVxDbbyC230HZjj4Iynb0IVC2o6rfEr3k6CMgtsEMLN3MAuj/tQBK1+qA0pkuKF3gUbqZIijdTB+Ubrs/TDcJSKObhB6lC30c7SRqgvJFXkg/6cSghD2PEq4xZfpJOsiunGfS/tKy/9+UV9FV/L+4SuVMOxpu9jqm4b+KxOvDrVngxOnbslg/FZpNLQE1lcAjD3agL0kluk064Pi8X2w/dRpOOvBX0HJm+qwWPWc5BP1O8QLfdQbZO3NewSzoPItZ7Dw/nEa/QxYX/VYr8rV/qbjIqzzZqM4oykYtRp1sZPwv02wU5EY+pZgb9bPRdu8r5i4cKcK/GJlRasSwmRu1RtPpMIyzUS83WsvdYnbH0SioPpWUjcPRLAI/bo8mpfmMKsbPpNXJ3b1qcr1ussjslFGtZEdDH90bTbTm/wGTW5okP+2V/HDq3bWpmwxG72vfTTySZT+b/Mm1qbDl8fsrufVcHLvcb/5C/w9EZtjw
  tokenizer_settings: eJyrVkrNL44vyc9OzVOyUlCySc1LsVPSUVAqSExBEgXywKK5+SmpOfG5iRXxOal56SUZQElDAzRgaGlhYWJmZGJhbGFmagbXlJlXUFoSn5eYm1oM1BWtBOFnphSDzAXbFF9SWZAKE0ksKUnNK8nMzwPaVpytFFsLAAVINS8=
  base: f9a7b7a5d451517407cabab31718ac9a
  label: completion
  text: prompt
  classes:
  - it is as black as it gets
  - it is blue
  - it is green
  - white
  objective: null
  context: 40
  label_mean: 0.0
  label_std: 1.0
  rows: 8
data:
  train: /runs/pairs.jsonl
  eval: /runs/pairs.jsonl
train:
  batch_size: 32
  max_steps: 2
  max_epochs: null
  max_secs: null
  optimizer:
    name: adamw
    lr: 0.0005
    weight_decay: 0.0
    momentum: null
    nesterov: null
    betas: null
    alpha: null
    eps: null
    initial_accumulator_value: null
    fused: true
    lr_factors:
      base_model.model.classifier.*: 120.0
  schedule:
    name: linear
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
  batch_size: 64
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
    metric: accuracy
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
    max_epochs: 20
    batch_size: 32
    eval_batch_size: 64
    optimizer:
      name: adamw
      lr: 0.0005
      weight_decay: 0.0
      fused: true
      lr_factors:
        base_model.model.classifier.*: 120.0
    schedule:
      name: linear
      warmup_fraction: 0.05
