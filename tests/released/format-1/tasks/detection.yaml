task: {kind: detection, model: ssdlite, backbone: test_efficientnet, pretrained: false, channels: 4, size: 64}
data: {train: data/boxes.json, eval: data/boxes.json}
train: {max_steps: 2, schedule_steps: 4, optimizer: {name: sgd, lr: 0.0001, momentum: 0}}
eval: {exporters: [], pictures: 0}
run: {device: cpu, threads: 1, save_checkpoints_steps: 2, probe_examples: 1}
