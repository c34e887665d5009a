# LoRA on the E2E challenge, by Novikova, Dušek and Rieser (CC BY-SA 4.0): facts about a restaurant, and descriptions.
# Get devset.csv and testset_w_refs.csv from github.com/tuetschek/e2e-dataset, and save them in e2e/ under the folder
# that MILEPOST_DATA names. It trains on the small development file, to suit a CPU.
task:
  kind: language
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  prompt: mr
  completion: ref
  lora: {rank: 8}
  generate: [bleu, chrf, rouge_l]
  new_tokens: 60
data:
  train: ${MILEPOST_DATA}/e2e/devset.csv
  eval: {path: "${MILEPOST_DATA}/e2e/testset_w_refs.csv", split: [0, 0.025]}    # A few prompts, each with many references.
train: {max_steps: 160}
run: {save_checkpoints_steps: 16, keep_checkpoint_max: 10}
