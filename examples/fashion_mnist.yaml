# Fashion-MNIST, by Zalando Research. On Debian and Ubuntu: apt-get install dataset-fashion-mnist
# Elsewhere, get the four IDX files from github.com/zalandoresearch/fashion-mnist and change the two paths.
task:
  kind: images
  classes: [T-shirt, Trouser, Pullover, Dress, Coat, Sandal, Shirt, Sneaker, Bag, Ankle boot]
  augment: []    # It pays only in a longer run.
data:
  train: /usr/share/datasets/fashion-mnist/train-images-idx3-ubyte.gz
  eval:
    test: /usr/share/datasets/fashion-mnist/t10k-images-idx3-ubyte.gz
train: {max_epochs: 2, batch_size: 128}
