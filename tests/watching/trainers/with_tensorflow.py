"""`manager DIR`, `keras DIR` and `score PATH`, for an interpreter that has TensorFlow."""

import json
import sys
import time

import tensorflow as tf

verb, path = sys.argv[1:3]
if verb == "manager":
    weight, optimizer = tf.Variable(tf.zeros(100_000)), tf.keras.optimizers.SGD(1.0)
    manager = tf.train.CheckpointManager(
        tf.train.Checkpoint(weight=weight, step=optimizer.iterations), path, max_to_keep=2
    )
    for _ in range(20):
        optimizer.minimize(lambda: -tf.reduce_sum(weight), [weight])  # Each step adds 1.
        manager.save()
        time.sleep(0.2)
elif verb == "keras":
    model = tf.keras.Sequential([tf.keras.layers.Dense(2, input_shape=[3])])
    model.compile("sgd", "mse")
    saver = tf.keras.callbacks.ModelCheckpoint
    names = ("model_{epoch}.keras", "weights.{epoch:02d}-{loss:.2f}.h5", "{epoch}.weights.h5", "cp-{epoch:04d}.ckpt")
    savers = [saver(f"{path}/{n}/{name}", save_weights_only=n > 1) for n, name in enumerate(names)]
    model.fit(tf.ones([4, 3]), tf.ones([4, 2]), epochs=3, callbacks=savers, verbose=0)
elif verb == "score":
    print(json.dumps({"updates": float(tf.train.load_variable(path, "weight/.ATTRIBUTES/VARIABLE_VALUE").mean())}))
