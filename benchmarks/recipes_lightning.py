"""A config's recipe as a Lightning program: the same network, datasets, loss, metrics, optimizer and schedule."""

import dataclasses

import lightning
import torch
from lightning.pytorch.utilities import suggested_max_num_workers
from torch.utils.data import DataLoader, TensorDataset

import milepost as mp


class Recipe(lightning.LightningModule):
    def __init__(self, task, spec, tuned):
        super().__init__()
        self.task, self.spec, self.tuned = task, spec, tuned
        self.network, self.metrics = task.build_model(), task.build_metrics()
        if not tuned:
            self.network.to(memory_format=torch.contiguous_format)
            if hasattr(self.network, "normalize"):  # The task's own would turn the pixels to channels-last.
                self.network.normalize.forward = lambda pixels: pixels / 127.5 - 1

    def configure_optimizers(self):
        optimizer = dataclasses.replace(self.spec.optimizer, fused=self.tuned or None).build(self.network)
        scheduler = self.spec.schedule.build(optimizer, int(self.trainer.estimated_stepping_batches))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def training_step(self, batch):
        loss = _mean(self.task.loss(self.network, batch))
        self.log("loss", loss, batch_size=len(batch[0]))
        return loss

    def on_validation_epoch_start(self):
        for metric in self.metrics.values():
            metric.reset()
            if isinstance(metric, torch.nn.Module):
                metric.to(self.device)

    def validation_step(self, batch):
        loss, predictions, targets = self.task.eval_step(self.network, batch)
        self.log("val_loss", _mean(loss), batch_size=len(batch[0]))
        for metric in self.metrics.values():
            metric.update(predictions, targets)

    def on_validation_epoch_end(self):
        self.scores = {}
        for name, metric in self.metrics.items():
            self.scores |= value if isinstance(value := metric.compute(), dict) else {name: float(value)}


def _mean(loss):
    return loss.total / loss.count if isinstance(loss, mp.Loss) else loss.mean()


def _loader(batches, tuned, cuda):
    """Files get the workers that Lightning suggests. Tuned, it has as many as Milepost."""
    suggested = 0 if isinstance(batches.dataset, TensorDataset) else suggested_max_num_workers(1)
    workers = batches.workers if tuned else suggested
    settings = {"num_workers": workers, "persistent_workers": workers > 0, "pin_memory": cuda}
    return DataLoader(batches.dataset, batches.batch_size, batches.shuffle, collate_fn=batches.collate_fn, **settings)


def run(experiment, folder, tuned):
    """It saves and validates as often as Milepost does: after each epoch, or else once at the end."""
    spec, (evaluation,), config = experiment.train_spec, experiment.eval_specs, experiment.config
    lightning.seed_everything(config.seed)
    module = Recipe(experiment.task, spec, tuned)
    limits = {"max_epochs": spec.max_epochs}
    if spec.max_steps:
        limits = {"max_steps": spec.max_steps, "val_check_interval": spec.max_steps, "check_val_every_n_epoch": None}
    trainer = lightning.Trainer(
        default_root_dir=folder,
        accelerator=config.device,
        devices=1,
        log_every_n_steps=config.log_step_count_steps,
        limit_val_batches=evaluation.steps,
        **limits,
    )
    trainer.fit(module, *(_loader(each.input_fn(), tuned, config.device == "cuda") for each in (spec, evaluation)))
    return module.scores
