import torch.nn.functional as F
from safetensors.torch import load_model
from torch import nn
from torch.utils.data import StackDataset
from transformers import Trainer, TrainerCallback, TrainingArguments

from mlp import BATCH, CHECKPOINTS, EVALUATED, LOG_STEPS, parts


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.network = parts.network()

    def forward(self, x, labels):
        logits = self.network(x)
        return {"loss": F.cross_entropy(logits, labels), "logits": logits}


class After(TrainerCallback):
    def __init__(self, function):
        self.function = function

    def on_step_end(self, *_, **__):
        self.function()


def _examples(count):
    x, y = parts.examples(count).tensors
    return StackDataset(x=x, labels=y)


def _accuracy(outputs):
    return {"accuracy": (outputs.predictions.argmax(1) == outputs.label_ids).mean()}


def _trainer(folder, steps, device="cpu", callbacks=None, **settings):
    """The same Adam as the others, so with neither its default clipping nor its default schedule."""
    batches = {"per_device_train_batch_size": BATCH, "per_device_eval_batch_size": EVALUATED}
    plain = {"max_grad_norm": 0, "lr_scheduler_type": "constant", "use_cpu": device == "cpu"}
    given = TrainingArguments(folder, num_train_epochs=1, logging_steps=LOG_STEPS, **batches, **plain, **settings)
    model = Mlp().to(device)
    return Trainer(
        model,
        given,
        train_dataset=_examples(steps * BATCH),
        eval_dataset=_examples(EVALUATED),
        compute_metrics=_accuracy,
        callbacks=callbacks,
        optimizers=(parts.adam(model), None),
    )


def train(folder, steps, after_step, device="cpu"):
    _trainer(folder, steps, device, [After(after_step)], save_strategy="no").train()


def evaluator(folder):
    trainer = _trainer(folder, CHECKPOINTS, save_steps=1)
    trainer.train()

    def evaluate(index):
        load_model(trainer.model, f"{folder}/checkpoint-{index + 1}/model.safetensors")
        return trainer.evaluate()

    return evaluate
