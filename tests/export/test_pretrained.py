import pytest
import torch

import milepost as mp

from support import eval_data, train
from tiny_models import published

transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")

TOKENS = torch.randint(6, 300, (8, 10), generator=torch.Generator().manual_seed(0))


class Own(mp.Task):
    def __init__(self, adapted, shift=0.0):
        self.folder, self.adapted, self.shift = str(published("chat")), adapted, shift

    def build_model(self):
        model = transformers.AutoModelForCausalLM.from_pretrained(self.folder)
        if self.shift:
            model.lm_head.register_forward_hook(lambda _, __, logits: logits + self.shift)
        return (peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM")) if self.adapted else model).train()

    def loss(self, model, batch):
        return model(input_ids=batch["tokens"], labels=batch["tokens"]).loss


def data():
    return mp.Batches({"tokens": TOKENS}, 4)


@pytest.mark.parametrize(("adapted", "form"), [(False, "hf"), (True, "hf"), (True, "peft")])
def test_an_exporter_writes_a_task_of_ones_own_for_from_pretrained(run, adapted, form):
    evaluation = mp.EvalSpec(data, exporters=mp.BestExporter(formats=[form]))
    train(run, Own(adapted), 5, evaluation, data, {"save_frozen_once": adapted})
    folder, library = run / "export/best/5", peft.AutoPeftModelForCausalLM if form == "peft" else None
    theirs = (library or transformers.AutoModelForCausalLM).from_pretrained(folder)
    assert theirs(TOKENS, labels=TOKENS).loss.item() == pytest.approx(mp.best(run).metrics["loss"], abs=1e-5)
    assert transformers.AutoTokenizer.from_pretrained(folder).chat_template
    assert mp.fingerprint(mp.load(folder, Own(adapted))) == mp.checkpoints(run)[-1].fingerprint


def test_files_that_open_as_another_model_are_not_published(run, tmp_path):
    train(run, task := Own(False, shift=1.0), 1, data=data)
    with pytest.raises(mp.MilepostError, match="not the model that was trained"):
        mp.Estimator(task, model_dir=run).export(tmp_path / "out", formats=["hf"])
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("form", ["hf", "peft"])
def test_another_kind_of_model_is_refused_before_training(run, form):
    with pytest.raises(mp.ConfigError, match=f"the {form} format needs"):
        train(run, evals=mp.EvalSpec(eval_data(), exporters=mp.BestExporter(formats=[form])))
    assert not (run / "checkpoints").exists()
