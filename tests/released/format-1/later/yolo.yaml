task: {kind: detection, backbone: test_efficientnet, pretrained: false, channels: 8, size: 64, strides: [8]}
data: {train: data/boxes.json, eval: data/boxes.json}
train: {max_steps: 2, schedule_steps: 4}
eval: {exporters: [], pictures: 0}
run: {device: cpu, threads: 1, save_checkpoints_steps: 2, probe_examples: 1}
