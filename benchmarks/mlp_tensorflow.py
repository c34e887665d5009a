"""Estimator's side of the job in `mlp`. For each line of JSON that it reads, it does the work and prints its time."""

import json
import sys
import time

import numpy as np
import tensorflow as tf

from mlp import BATCH, CHECKPOINTS, EVALUATED, pace


class Clock(tf.estimator.SessionRunHook):
    def begin(self):
        self.times = []

    def after_run(self, context, values):
        self.times.append(time.perf_counter())


def examples(count):
    generator = np.random.default_rng(0)
    columns = {"x": generator.standard_normal((count, 64), np.float32)}, generator.integers(10, size=count)
    return tf.data.Dataset.from_tensor_slices(columns)


def trained(folder, steps, hooks=(), **config):
    estimator = tf.estimator.DNNClassifier(
        [128],
        [tf.feature_column.numeric_column("x", 64)],
        n_classes=10,
        optimizer=lambda: tf.keras.optimizers.legacy.Adam(1e-3),
        config=tf.estimator.RunConfig(folder, **config),
    )
    count = steps * BATCH
    return estimator.train(lambda: examples(count).shuffle(count).batch(BATCH).prefetch(tf.data.AUTOTUNE), hooks)


def step(folder, steps):
    trained(folder, steps, [clock := Clock()])
    return pace(clock.times)


def evaluation(folder):
    estimator = trained(folder, CHECKPOINTS, save_checkpoints_steps=1, keep_checkpoint_max=None)
    began = time.perf_counter()
    for index in range(CHECKPOINTS):
        file = f"{folder}/model.ckpt-{index + 1}"
        estimator.evaluate(lambda: examples(EVALUATED).batch(EVALUATED), checkpoint_path=file)
    return (time.perf_counter() - began) / CHECKPOINTS


for work, *given in map(json.loads, sys.stdin):
    print({"step": step, "evaluation": evaluation}[work](*given), flush=True)
