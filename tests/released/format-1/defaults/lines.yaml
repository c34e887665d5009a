task: {kind: language, context: 8, width: 8, layers: 1, heads: 2, dropout: 0}
data: {train: lines.jsonl, eval: lines.jsonl}
train: {max_steps: 2, schedule_steps: 4}
run: {device: cpu, threads: 1, save_checkpoints_steps: 2, probe_examples: 1}
