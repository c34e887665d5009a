import torch.nn.functional as F

import milepost as mp

from mlp import BATCH, CHECKPOINTS, EVALUATED, parts


class Mlp(mp.Task):
    def build_model(self):
        return parts.network()

    def build_optimizer(self, model):
        return parts.adam(model)

    def loss(self, model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])


class Scored(Mlp):
    def build_metrics(self):
        return {"accuracy": parts.accuracy()}


class After(mp.Hook):
    def __init__(self, function):
        self.function = function

    def after_step(self, ctx):
        self.function()


def _training_data(steps):
    return lambda: mp.Batches(parts.examples(steps * BATCH), BATCH, shuffle=True)


def evaluation_data():
    return mp.Batches(parts.examples(EVALUATED), EVALUATED)


def train(folder, steps, after_step, device="cpu"):
    """With an evaluation, so that its trial comes before the first step."""
    estimator = mp.Estimator(Mlp(), mp.RunConfig(folder, device=device))
    spec = mp.TrainSpec(_training_data(steps), steps, [After(after_step)])
    mp.train_and_evaluate(estimator, spec, mp.EvalSpec(evaluation_data))


def trained(folder, checkpoints):
    config = mp.RunConfig(folder, device="cpu", save_checkpoints_steps=1, keep_checkpoint_max=None)
    return mp.Estimator(Scored(), config).train(_training_data(checkpoints), checkpoints)


def evaluator(folder):
    estimator = trained(folder, CHECKPOINTS)
    return lambda index: estimator.evaluate(evaluation_data, checkpoint=index + 1)
