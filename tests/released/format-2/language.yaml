task: {kind: language, model: ./chat, lora: {rank: 1}, generate: [chrf, rouge_l], new_tokens: 4}
data: {train: pairs.jsonl, eval: pairs.jsonl}
train: {max_steps: 2, schedule_steps: 4}
run: {device: cpu, threads: 1, save_checkpoints_steps: 2, probe_examples: 1}
