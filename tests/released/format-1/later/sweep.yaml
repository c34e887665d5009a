task: {kind: tabular, label: amount, model: linear}
data: {train: data/table.csv, test: data/table.csv}
train: {max_steps: 3}
eval: {exporters: []}
run: {device: cpu, probe_examples: 1, keep_checkpoint_max: 1}
sweep: {space: {train.optimizer.lr: [0.001, 0.1]}, halving: {rungs: 1}, folds: 2}
