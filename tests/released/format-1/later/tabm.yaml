task: {kind: tabular, label: three, model: tabm, hidden_units: [4]}
data: data/table.csv
train: {max_steps: 2, schedule_steps: 4}
eval: {exporters: [], pictures: 0}
run: {device: cpu, threads: 1, save_checkpoints_steps: 2, probe_examples: 1}
