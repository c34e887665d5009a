"""`lightning DIR`, `hugging_face DIR` and `score PATH`. Each step adds 1 to the weights, so a file shows its step."""

import json
import sys
import time

import torch
from safetensors.torch import load_file

verb, path = sys.argv[1:]
data = [{"x": torch.zeros(1)}] * 20


def loss_of(model):
    time.sleep(0.1)
    return -model.weight.sum()


if verb == "score":
    state = torch.load(path)["state_dict"] if path.endswith(".ckpt") else load_file(f"{path}/model.safetensors")
    print(json.dumps({"updates": state["weight"].mean().item()}))
elif verb == "lightning":
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(100_000))

        def training_step(self, batch):
            return loss_of(self)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1.0)

    saver = lightning.pytorch.callbacks.ModelCheckpoint(path, every_n_train_steps=2, save_last=True)
    trainer = lightning.Trainer(max_steps=40, callbacks=[saver], logger=False, accelerator="cpu")
    trainer.fit(Model(), torch.utils.data.DataLoader(data))
else:
    import transformers

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(100_000))

        def forward(self, x):
            return {"loss": loss_of(self)}

    saving = {"max_steps": 40, "save_steps": 2, "save_total_limit": 2, "report_to": [], "use_cpu": True}
    plain = {"optim": "sgd", "learning_rate": 1.0, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    transformers.Trainer(Model(), transformers.TrainingArguments(path, **saving, **plain), train_dataset=data).train()
