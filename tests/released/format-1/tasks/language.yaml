task: {kind: language, context: 8, width: 8, layers: 1, heads: 2, dropout: 0, new_tokens: 4}
data: {train: data/text.txt, eval: data/text.txt}
train: {max_steps: 2, schedule_steps: 4}
eval: {exporters: [], pictures: 0}
run: {device: cpu, threads: 1, save_checkpoints_steps: 2, probe_examples: 1}
