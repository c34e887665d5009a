task: {kind: tabular, label: two, types: {three: category}, hidden_units: [4], dropout: 0}
data: {train: data/table.csv, eval: data/table.csv}
train: {max_steps: 2, schedule_steps: 4}
eval: {exporters: [], pictures: 0}
run: {device: cpu, threads: 1, save_checkpoints_steps: 2, probe_examples: 1}
