task: {kind: tabular, label: late, hidden_units: [4], dropout: 0}
data: table.csv
train: {max_steps: 2, schedule_steps: 4}
run: {device: cpu, threads: 1, save_checkpoints_steps: 2, probe_examples: 1}
