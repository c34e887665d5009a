"""What makes a run useless, or its proof empty, is said."""

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler

import milepost as mp

from support import Call, Noisy, Plain, estimator, eval_data, points, results, task_with, train, train_data


def warnings(caplog):
    return [record.message for record in caplog.records if record.levelname == "WARNING"]


def test_a_sound_run_is_summed_up_and_gets_no_warning(run, caplog):
    def build(self):
        model = Noisy().build_model()
        model[0].requires_grad_(False)
        model[1].eval()
        return model

    spec = mp.EvalSpec(eval_data(), early_stopping=mp.EarlyStopping(patience=2))
    train(run, task_with(Noisy, build_model=build), 17, spec)
    line = "227 parameters, 83 (36.6%) trainable; Adam at lr 0.01; MultiStepLR at each step; 17 steps; 4 evaluations"
    assert line in caplog.messages and len(results(run)) == 4 and not warnings(caplog)


def wrapped(self):
    return nn.Sequential(Noisy().build_model().eval())


def scheduled(make):
    return {"task": task_with(build_scheduler=lambda self, optimizer, total: make(optimizer)), "steps": 60}


def stopping(**rule):
    return mp.EvalSpec(eval_data(), early_stopping=mp.EarlyStopping(**rule))


class Lightning(mp.Hook):
    def on_epoch_end(self, ctx):
        self.on_any(ctx)

    def on_any(self, ctx):
        pass


PREMISES = {
    "`0` trains in test mode": {"task": task_with(build_model=wrapped)},
    "StepLR takes the learning rate from 0.01": scheduled(lambda own: lr_scheduler.StepLR(own, 1, 0.7)),
    "LambdaLR takes the learning rate": scheduled(lambda own: lr_scheduler.LambdaLR(own, lambda t: max(1 - t / 9, 0))),
    "configure_optimizers is never called": {"task": task_with(configure_optimizers=lambda self: None)},
    "Did you mean build_optimizer?": {"task": task_with(build_optimiser=lambda self, model: None)},
    "Did you mean after_epoch?": {"hooks": [Lightning()]},
    "early stopping cannot act": {"evals": stopping(patience=2)},
    "early stopping may never act": {"evals": stopping(patience=2), "config": {"save_checkpoints_steps": None}},
    "a last batch of one": {"task": Noisy(), "data": train_data(9), "steps": 2},
}


@pytest.mark.parametrize("said", PREMISES)
def test_a_wrong_premise_is_named_before_the_first_step(run, caplog, said):
    before = []

    def first(ctx):
        before.extend(warnings(caplog))
        ctx.request_stop()

    settings = PREMISES[said]
    train(run, **settings | {"hooks": [*settings.get("hooks", ()), Call(before_step=first)]})
    assert len(before) == 1 and said in before[0]


def test_a_loop_of_ones_own_hears_of_a_collapsed_rate_and_of_idle_stopping(run, caplog):
    model = Plain().build_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    state = {"optimizer": optimizer, "scheduler": lr_scheduler.StepLR(optimizer, 1, 0.1)}
    spec = mp.EvalSpec(score=lambda own: {"loss": own[0].bias.sum()}, early_stopping=mp.EarlyStopping(patience=5))
    with mp.Session(mp.RunConfig(run, save_checkpoints_steps=12), model, state=state, evaluate=spec) as session:
        for _ in session.epochs(3):
            for x, y in session.batches(train_data()()):
                F.cross_entropy(model(x), y).backward()
                optimizer.step()
                state["scheduler"].step()
    idle, rate = warnings(caplog)
    assert "this run has only 2" in idle and "the learning rate has fallen" in rate


SHARED = {"scale": 1.0}


class Scaled(nn.Linear):
    scale = 1.0

    def forward(self, x):
        return super().forward(x) * SHARED["scale"] * self.scale


@pytest.mark.parametrize("where", ["a global", "the class"])
def test_state_that_the_inline_evaluator_shares_with_training_is_not_called_proved(run, caplog, monkeypatch, where):
    def change(ctx):
        if ctx.step == 12:
            monkeypatch.setitem(SHARED, "scale", 2.0) if where == "a global" else monkeypatch.setattr(
                Scaled, "scale", 2.0
            )

    task = task_with(build_model=lambda self: Scaled(8, 3))
    train(run, task, 20, mp.EvalSpec(eval_data()), hooks=[Call(after_step=change)])
    assert [any("not proved" in note for note in item["notes"]) for item in results(run)] == [False, False, True, True]
    assert len(warnings(caplog)) == 1 and "(37 examples, not proved)" in caplog.text


def test_a_transformer_resumes_without_being_accused(run, caplog):
    def build(self):
        return nn.Sequential(
            nn.Unflatten(1, (2, 4)),
            nn.Linear(4, 64),
            nn.TransformerEncoderLayer(64, 4, batch_first=True),
            nn.Flatten(),
            nn.Linear(128, 3),
        )

    for steps in (5, 6):
        train(run, task_with(build_model=build), steps)
    assert not warnings(caplog)


class Words(nn.Module):
    def __init__(self, looped=False):
        super().__init__()
        self.table, self.looped = nn.Embedding(20, 3), looped

    def forward(self, ids):
        found = self.table(ids)
        return sum(found[:, at] for at in range(int(ids.shape[1]))) if self.looped else found.mean(1)


def padded():
    def pad(rows):
        return nn.utils.rnn.pad_sequence([ids for ids, _ in rows], True), torch.tensor([label for _, label in rows])

    return mp.Batches([(torch.arange(3 + row // 2), row % 3) for row in range(16)], 4, collate_fn=pad)


@pytest.mark.parametrize("looped", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_export_frees_an_axis_along_which_the_batches_vary_or_names_it(run, caplog, looped):
    task = task_with(build_model=lambda self: Words(looped))
    train(run, task, 4, data=padded)
    served = onnxruntime.InferenceSession(estimator(run, task).export(formats="onnx") + "/model.onnx")
    assert served.get_inputs()[0].shape == ["batch", 4 if looped else "length"]
    assert ("the export fixes axis 1 of ids at 4" in caplog.text) == looped
    ids = torch.ones(2, 4 if looped else 15, dtype=torch.long)
    assert served.run(None, {"ids": ids.numpy()})[0] == pytest.approx(mp.load(run, task)(ids).detach(), abs=1e-5)


@pytest.mark.slow
def test_a_sessions_export_frees_it_too(run):
    model, exporter = Words(), mp.LatestExporter(formats=["onnx"])
    optimizer, spec = (
        torch.optim.SGD(model.parameters(), 0.1),
        mp.EvalSpec(score=lambda own: {"loss": own.table.weight.sum()}, exporters=[exporter]),
    )
    with mp.Session(run, model, state={"optimizer": optimizer}, evaluate=spec) as session:
        for ids, labels in session.batches(padded(), max_steps=4):
            F.cross_entropy(model(ids), labels).backward()
            optimizer.step()
    served = onnxruntime.InferenceSession(session.exports["latest"] + "/model.onnx")
    assert served.get_inputs()[0].shape == ["batch", "length"]


def test_a_shuffled_hugging_face_stream_loses_no_example_on_resuming(run, other, caplog):
    import datasets

    x, y = points().tensors

    def data():
        stream = datasets.Dataset.from_dict({"at": range(64)}).to_iterable_dataset(4).shuffle(seed=0, buffer_size=20)
        return mp.Batches(stream, 8, collate_fn=lambda rows: (x[at := [row["at"] for row in rows]], y[at], at))

    def seen(where, *stops):
        found = []
        for steps in stops:
            train(where, Plain(), steps, data=data, hooks=[Call(after_step=lambda ctx: found.extend(ctx.batch[2]))])
        return found

    assert seen(run, 3, 11, 16) == (unbroken := seen(other, 16)) and sorted(unbroken) == sorted(2 * [*range(64)])
    assert not warnings(caplog)
