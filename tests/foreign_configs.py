"""Small configs of TF Object Detection and PaddleDetection."""

PIPELINE = """
model { ssd {
  num_classes: 2
  image_resizer { fixed_shape_resizer { height: 96, width: 128 } }
  feature_extractor: { type: 'ssd_resnet50_v1_fpn_keras'
    conv_hyperparams { regularizer { l2_regularizer { weight: 4e-4 }}}}
  post_processing { batch_non_max_suppression { iou_threshold: 0.6000000238418579 max_total_detections: 50 } }
  matcher { argmax_matcher { matched_threshold: 0.5 } }
} }
train_config: {
  batch_size: 2;  # A comment.
  num_steps: 900
  keep_checkpoint_max: 0
  fine_tune_checkpoint: "zoo/ckpt-0"
  data_augmentation_options { random_horizontal_flip {} }
  data_augmentation_options { random_rotation90 {} }
  optimizer { momentum_optimizer { learning_rate { cosine_decay_learning_rate {
    learning_rate_base: .08 total_steps: 1000 warmup_learning_rate: .02 warmup_steps: 100
  } } } }
}
train_input_reader { label_map_path: "labels.pbtxt" tf_record_input_reader { input_path: ["a-?????", "b" ".record"] } }
eval_config { run_all_checkpoints: true eval_interval_secs: 30 eval_batch_size: 3 }
eval_input_reader { tf_record_input_reader { input_path: "val.record" } }
"""
BASE = """
architecture: FCOS
FCOS: {backbone: ResNet, fcos_head: FCOSHead}
ResNet: {depth: 18}
FCOSHead: {prior_prob: 0.01, nms: {keep_top_k: 30}}
epoch: 12
TrainDataset: !COCODataSet {dataset_dir: coco, image_dir: pictures, anno_path: train.json}
TrainReader: {batch_size: 2, sample_transforms: [{Decode: {}}, {Mixup: {}}, {RandomFlip: {}}]}
LearningRate:
  base_lr: 0.01
  schedulers:
  - !PiecewiseDecay {gamma: 0.5, milestones: [8, 11]}
  - !LinearWarmup {start_factor: 0., epochs: 1}
"""
PADDLE = """
_BASE_: [base.yml]
use_ema: True
TrainDataset: !VOCDataSet {dataset_dir: voc, anno_path: train.txt, label_list: labels.txt}
"""
