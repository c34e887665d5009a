task: {kind: images, size: 8, width: 4}
data: {train: data/pictures, eval: data/pictures}
train: {max_steps: 2, schedule_steps: 4}
eval: {exporters: [], pictures: 0}
run: {device: cpu, threads: 1, save_checkpoints_steps: 2, probe_examples: 1}
