# Blood cells, labelled by cosmicad, akshaylamba and shenggan (MIT licence). Get the folder BCCD from
# github.com/Shenggan/BCCD_Dataset, and save it as bccd in the folder that MILEPOST_DATA names.
task:
  kind: detection
  augment: [flip, vflip, crop, color]    # A smear has no up or down.
  # Cropping enlarges the cells, so training at 256 x 320 matches evaluating at 288 x 360.
  size: 288
  max_size: 360
  stretch: true
  scales: [256]
  strides: [8, 16]    # No cell is large enough to need the coarsest map, or the backbone's last stage.
data:
  train: ${MILEPOST_DATA}/bccd/ImageSets/Main/train.txt
  eval:
    val: ${MILEPOST_DATA}/bccd/ImageSets/Main/val.txt
train: {max_steps: 360}
run: {save_checkpoints_steps: 120}
