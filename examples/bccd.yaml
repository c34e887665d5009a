# Blood cells, labelled by cosmicad, akshaylamba and shenggan (MIT licence). Get the folder BCCD from
# github.com/Shenggan/BCCD_Dataset, and save it as bccd in the folder that MILEPOST_DATA names.
task:
  kind: detection
  size: 240
  augment: [flip, vflip, color]    # A smear has no up or down.
data:
  train: ${MILEPOST_DATA}/bccd/ImageSets/Main/train.txt
  eval:
    val: ${MILEPOST_DATA}/bccd/ImageSets/Main/val.txt
train: {max_steps: 1200, ema_decay: 0.99}
run: {save_checkpoints_steps: 200}
