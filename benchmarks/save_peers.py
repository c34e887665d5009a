"""Other tools' ways to save a model and its optimizer. Each takes a folder, and returns how long it blocked."""

import lightning
import torch
import torch.distributed.checkpoint as dcp
from ignite.engine import Engine
from ignite.handlers import Checkpoint
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from transformers import Trainer, TrainingArguments

from timing import timed


def savers(model, optimizer, folder):
    def state():
        return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}

    owners, cuda = {"model": model, "optimizer": optimizer}, next(model.parameters()).is_cuda
    return {
        "`async_save` with a reused stager": _async_save(state, cuda),
        "`torch.save`": lambda place: timed(lambda: torch.save(state(), f"{place}/state.pt")),
        "Ignite": lambda place: timed(Checkpoint(owners, place), Engine(lambda *_: None)),
        "Hugging Face Trainer": _trainer(model, optimizer, folder, cuda),
        "Lightning": _lightning(model, optimizer),
    }


def _async_save(state, cuda):
    options = {"use_pinned_memory": cuda, "use_non_blocking_copy": cuda}
    stager = DefaultStager(StagingOptions(use_shared_memory=False, use_async_staging=False, **options))

    def save(place):
        started = []
        took = timed(lambda: started.append(dcp.async_save(state(), checkpoint_id=place, async_stager=stager)))
        started[0].result()
        return took

    return save


def _trainer(model, optimizer, folder, cuda):
    trainer = Trainer(model, TrainingArguments(folder, use_cpu=not cuda), optimizers=(optimizer, None))
    trainer.lr_scheduler = torch.optim.lr_scheduler.ConstantLR(torch.optim.SGD(model.parameters()))

    def save(place):
        trainer.args.output_dir = place
        return timed(trainer._save_checkpoint, model, None)  # What its loop calls. No public method saves as much.

    return save


def _lightning(model, optimizer):
    module, trainer = lightning.LightningModule(), lightning.Trainer(logger=False, devices=1)
    module.model = model
    trainer.strategy.connect(module)
    trainer.optimizers = [optimizer]
    return lambda place: timed(trainer.save_checkpoint, f"{place}/state.ckpt")
