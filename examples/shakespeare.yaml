# A character model of Tiny Shakespeare. Get data/tinyshakespeare/input.txt from github.com/karpathy/char-rnn,
# and save it as tinyshakespeare/input.txt in the folder that MILEPOST_DATA names.
# To shard it over two ranks: milepost train examples/shakespeare.yaml --processes 2
task: {kind: language, context: 64, dropout: 0}
data:
  train:
    path: ${MILEPOST_DATA}/tinyshakespeare/input.txt
    split: [0, 0.9]
  eval:
    path: ${MILEPOST_DATA}/tinyshakespeare/input.txt
    split: [0.9, 1]
train:
  max_steps: 1000
  batch_size: 32
  micro_batches: 2    # Two passes of 16 windows make one update.
run: {save_checkpoints_steps: 250, train_distribute: fsdp}
