"""TensorFlow's side of `tables.py`. For each line of JSON that it reads, it trains and prints the time for a step."""

import json
import sys
import time

import tensorflow as tf

import adult_work


class Clock(tf.estimator.SessionRunHook):
    def begin(self):
        self.times = []

    def after_run(self, context, values):
        self.times.append(time.perf_counter())


features, labels = adult_work.read()
for folder, hidden_units, batch_size, steps in map(json.loads, sys.stdin):

    def input_fn(batch_size=batch_size):
        rows = tf.data.Dataset.from_tensor_slices((features, labels))
        return rows.shuffle(len(labels)).repeat().batch(batch_size).prefetch(tf.data.AUTOTUNE)

    estimator = tf.estimator.DNNClassifier(hidden_units, adult_work.columns(tf.feature_column, features), folder)
    estimator.train(input_fn, max_steps=steps, hooks=[clock := Clock()])
    print(adult_work.pace(clock.times), flush=True)
