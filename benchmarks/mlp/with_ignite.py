import torch
import torch.nn.functional as F
from ignite.engine import Engine, Events, create_supervised_evaluator, create_supervised_trainer
from ignite.handlers import Checkpoint
from ignite.metrics import Accuracy, Loss

from mlp import CHECKPOINTS, LOG_STEPS, parts


def train(folder, steps, after_step, device="cpu"):
    model = parts.network().to(device)
    trainer = create_supervised_trainer(model, parts.adam(model), F.cross_entropy, device, non_blocking=True)
    trainer.add_event_handler(Events.ITERATION_COMPLETED, after_step)

    @trainer.on(Events.ITERATION_COMPLETED(every=LOG_STEPS))
    def log(engine):
        print(f"step {engine.state.iteration}  loss {engine.state.output:.4g}")

    trainer.run(parts.training_loader(steps, device))


def evaluator(folder):
    files = []
    for index in range(CHECKPOINTS):
        saver = Checkpoint({"model": parts.network()}, f"{folder}/{index}")
        saver(Engine(lambda *_: None))
        files.append(saver.last_checkpoint)
    model, loader = parts.network(), parts.evaluation_loader()
    engine = create_supervised_evaluator(model, {"accuracy": Accuracy(), "loss": Loss(F.cross_entropy)})

    def evaluate(index):
        Checkpoint.load_objects({"model": model}, torch.load(files[index]))
        return engine.run(loader).metrics

    return evaluate
