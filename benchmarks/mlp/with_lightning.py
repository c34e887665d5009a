import lightning
import torch.nn.functional as F

from mlp import CHECKPOINTS, LOG_STEPS, parts


class Mlp(lightning.LightningModule):
    def __init__(self, after_step=lambda: None):
        super().__init__()
        self.network, self.accuracy, self.after_step = parts.network(), parts.accuracy(), after_step

    def configure_optimizers(self):
        return parts.adam(self.network)

    def training_step(self, batch):
        loss = F.cross_entropy(self.network(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def on_train_batch_end(self, *_):
        self.after_step()

    def validation_step(self, batch):
        logits = self.network(batch[0])
        self.accuracy.update(logits, batch[1])
        self.log_dict({"loss": F.cross_entropy(logits, batch[1]), "accuracy": self.accuracy})


def _trainer(folder, device="cpu"):
    settings = {"max_epochs": 1, "log_every_n_steps": LOG_STEPS}
    return lightning.Trainer(default_root_dir=folder, accelerator=device, devices=1, **settings)


def train(folder, steps, after_step, device="cpu"):
    _trainer(folder, device).fit(Mlp(after_step), parts.training_loader(steps, device), parts.evaluation_loader())


def evaluator(folder):
    trainer, model, loader = _trainer(folder), Mlp(), parts.evaluation_loader()
    trainer.fit(model, parts.training_loader(1), loader)
    for index in range(CHECKPOINTS):
        trainer.save_checkpoint(f"{folder}/{index}.ckpt")
    return lambda index: trainer.validate(model, loader, f"{folder}/{index}.ckpt", verbose=False)
