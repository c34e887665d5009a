import collections
import dataclasses
import json
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import nn

import milepost as mp
from milepost.run import checkpoints
from milepost.run.directory import Run
from milepost.state import probe

from support import (
    Call,
    Noisy,
    Plain,
    estimator,
    eval_data,
    exported,
    final,
    flip_byte,
    on_disk,
    points,
    results,
    task_with,
    train,
)


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.value = 1.0
        self.register_buffer("offset", torch.zeros(()), persistent=False)

    def forward(self, x):
        return x * self.value + self.offset


def network(**replaced):
    layers = {
        "first": nn.Linear(8, 16),
        "norm": nn.BatchNorm1d(16),
        "gain": Gain(),
        "act": nn.ReLU(),
        "last": nn.Linear(16, 3),
    }
    return nn.Sequential(collections.OrderedDict(layers | replaced))


def building(build):
    return task_with(build_model=lambda self: build())


def rewritten(change):
    """Alter the stored weights and seal them again, as a buggy writer would: the checksums then hold."""

    def rewrite(run):
        old = Run(run).checkpoints.get(10)
        folder = run / "checkpoints" / "10"
        tensors = {name: tensor.clone() for name, tensor in load_file(folder / "ema.safetensors").items()}
        save_file(change(tensors, run), folder / "ema.safetensors")
        contents = {name: [(folder / name).read_bytes()] for name in old.files}
        checkpoints.delete(old)
        checkpoints.commit(old.store, old.folder, contents, step=10, fingerprints=old.fingerprints)

    return rewrite


def swap(run, name):
    first, second = (run / "checkpoints" / step / name for step in ("5", "10"))
    data = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(data)


def renamed():
    model = network()
    model._modules["head"] = model._modules.pop("last")
    return model


def tied():
    model = network()
    model.norm.bias = model.first.bias
    return model


def edited_forward():
    model = network()
    model.forward = lambda x: 1.01 * nn.Sequential.forward(model, x)
    return model


def overwritten_on_loading():
    model = network()
    model.register_load_state_dict_post_hook(lambda module, keys: (module.norm.reset_running_stats(), None)[1])
    return model


FAULTS = {
    "unsaved attribute": ({"hook": lambda ctx: setattr(ctx.model.gain, "value", 1.1)}, "first differ at `gain`"),
    "non-persistent buffer": ({"hook": lambda ctx: ctx.model.gain.offset.add_(0.01)}, "first differ at `gain`"),
    "model cast to fp16": (
        {"build": lambda: network().half()},
        r"`first.weight` was cast from float32 to float16 \(largest",
    ),
    "file cast to fp16": (
        {"files": rewritten(lambda tensors, run: tensors | {"last.bias": tensors["last.bias"].half()})},
        "`last.bias` is stored as float16, not float32",
    ),
    "EMA swapped for raw": (
        {"files": rewritten(lambda tensors, run: load_file(run / "checkpoints/10/model.safetensors"))},
        "these are its raw weights, not its ema ones",
    ),
    "stale tensor": (
        {
            "files": rewritten(
                lambda tensors, run: (
                    tensors | {"norm.bias": load_file(run / "checkpoints/5/ema.safetensors")["norm.bias"]}
                )
            )
        },
        "`norm.bias` is stored with the norm",
    ),
    "edited forward": ({"build": edited_forward}, "first differ at the model's own forward"),
    "changed activation": ({"build": lambda: network(act=nn.LeakyReLU())}, "first differ at `act`"),
    "changed epsilon": ({"build": lambda: network(norm=nn.BatchNorm1d(16, eps=1e-4))}, "first differ at `norm`"),
    "renamed layer": ({"build": renamed}, "needs head.weight, head.bias.*holds last"),
    "changed width": (
        {"build": lambda: network(last=nn.Linear(16, 4))},
        r"last.weight is \[3, 16\] there and \[4, 16\]",
    ),
    "newly tied": ({"build": tied}, "`first.bias` changed on loading"),
    "statistics reset on loading": ({"build": overwritten_on_loading}, "`norm.running_mean` changed on loading"),
    "changed loss": ({"loss": lambda self, model, batch: 2 * Plain().loss(model, batch)}, "the task's `loss` differs"),
    "flipped byte": (
        {"files": lambda run: flip_byte(run / "checkpoints/10/ema.safetensors")},
        "ema.safetensors does not match",
    ),
    "truncated file": (
        {"files": lambda run: (run / "checkpoints/10/probe.json").write_text("{")},
        "probe.json has 1 bytes",
    ),
    "swapped files": ({"files": lambda run: swap(run, "ema.safetensors")}, "10/ema.safetensors does not match"),
    "swapped manifests": ({"files": lambda run: swap(run, "manifest.json")}, "manifest of step 5, not of step 10"),
}


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught_and_named(run, name, threads):
    fault, message = FAULTS[name]
    hooks = [Call(after_step=fault["hook"])] if "hook" in fault else []
    train(run, building(network), hooks=hooks, ema_decay=0.5, precision="bf16")
    fault.get("files", lambda run: None)(run)
    task = task_with(build_model=lambda self: fault.get("build", network)(), loss=fault.get("loss", Plain.loss))
    with pytest.raises((mp.MismatchError, mp.DamagedError), match=message):
        estimator(run, task).evaluate(eval_data(), threads=threads, precision="bf16")
    assert not results(run) and not mp.verify(estimator(run, task)).ok


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.out = nn.LSTM(2, 64, batch_first=True), nn.Linear(64, 3)

    def forward(self, x):
        return self.out(self.lstm(x.view(-1, 4, 2))[0][:, -1])


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.out = nn.Embedding(3, 64), nn.Linear(64, 3, bias=False)
        self.layer = nn.TransformerEncoderLayer(64, 4, 512, batch_first=True)
        self.out.weight = self.embed.weight

    def forward(self, x):
        return self.out(self.layer(self.embed(x.long().clamp(-1, 1) + 1)).mean(1))


def convolutional():
    layers = [nn.Linear(8, 768), nn.Unflatten(1, (3, 16, 16)), nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Dropout(), nn.Linear(3136, 3))


MODELS = {"mlp": Plain().build_model, "cnn": convolutional, "lstm": Recurrent, "transformer": Transformer}


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("name", MODELS)
def test_a_clean_run_raises_no_false_alarm(run, name, precision, compiled):
    torch.compiler.reset()
    settings = {"precision": precision, "compile": compiled}
    evals = [
        mp.EvalSpec(eval_data(35, 5), name="same", weights="raw", **settings),
        mp.EvalSpec(eval_data(35, 35), name="threads", threads=2, **settings),
    ]
    metrics, _ = train(run, building(MODELS[name]), evals=evals, ema_decay=0.9, **settings)
    assert metrics["same"].result.checks == metrics["threads"].result.checks == ("checksums", "fingerprint", "probe")
    assert not metrics["same"].result.notes and "tolerance of 1e-05" in metrics["threads"].result.notes[0]


def test_compiled_training_and_evaluation_are_compiled_and_the_probe_is_not(run, monkeypatch):
    graphs, compile = [], torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda item: compile(item, backend=lambda graph, _: (graphs.append(graph), graph)[1])
    )
    metrics, _ = train(run, evals=mp.EvalSpec(eval_data(32, 16), compile=True), compile=True)
    assert len(graphs) == 2 and metrics == estimator(run).evaluate(eval_data(32, 16))


def test_another_stack_gets_a_tolerance_that_still_shows_a_changed_epsilon(run, monkeypatch):
    train(run, building(network))
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("9.0.0"))
    assert "tolerance of 0.0001" in estimator(run, building(network)).evaluate(eval_data()).result.notes[0]
    with pytest.raises(mp.MismatchError, match="`norm`"):
        estimator(run, building(lambda: network(norm=nn.BatchNorm1d(16, eps=1e-3)))).evaluate(eval_data())


@pytest.mark.parametrize("on_mismatch", ["fail", "warn"])
def test_a_mismatch_is_recorded_and_never_becomes_the_best(run, on_mismatch):
    drift = Call(after_step=lambda ctx: setattr(ctx.model.gain, "value", 1.0 if ctx.step < 8 else 1.1))
    arguments = run, building(network), 15, mp.EvalSpec(eval_data(), exporters=[mp.BestExporter(), mp.LatestExporter()])
    if on_mismatch == "fail":
        with pytest.raises(mp.EvaluationError, match=r"steps 10, 15: .*first differ at `gain`"):
            train(*arguments, hooks=[drift])
        assert [failure["cause"] for failure in mp.status(run)["failures"]] == ["mismatch"] * 2
    else:
        train(*arguments, hooks=[drift], config={"on_mismatch": "warn"})
        assert [bool(result["mismatch"]) for result in results(run)] == [False, True, True]
        assert results(run)[2]["metrics"]["loss"] < results(run)[0]["metrics"]["loss"]
    assert exported(run, "best") == exported(run, "latest") == [5] and mp.status(run)["best"]["eval"]["step"] == 5


class Jitter(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.source, self.generator = source, torch.Generator()

    def forward(self, x):
        if self.source == "entropy":
            return x + np.random.default_rng().random()
        return x + torch.rand(x.shape, generator=self.generator if self.source == "own" else None)


@pytest.mark.parametrize(("source", "probed"), [("global", True), ("own", True), ("entropy", False)])
def test_a_model_that_is_random_in_test_mode_is_recognised(run, source, probed):
    metrics, _ = train(run, building(lambda: network(gain=Jitter(source))), evals=mp.EvalSpec(eval_data()))
    assert "random in test mode" in metrics.result.notes[0] and ("probe" in metrics.result.checks) == probed


class Fidgety(nn.Module):
    """Changes every kind of state that it has on each call, in test mode too."""

    def __init__(self):
        super().__init__()
        self.scale, self.table = nn.Parameter(torch.ones(16)), nn.Embedding(2, 16, max_norm=0.5)
        self.register_buffer("in_place", torch.zeros(()))
        self.register_buffer("rebound", torch.zeros(()))
        self.calls, self.history = 0, [0.0]

    def forward(self, x):
        self.calls += 1
        self.history.append(self.calls / 100)
        self.in_place += 0.01
        self.rebound = self.rebound + 0.01
        self.scale.data.mul_(0.99)
        return (
            x * self.scale + self.table(torch.tensor(1)) + self.in_place + self.rebound + sum(self.history) / self.calls
        )

    def get_extra_state(self):
        return {"calls": self.calls, "history": self.history}

    def set_extra_state(self, state):
        self.calls, self.history = state["calls"], state["history"]


def test_training_is_bit_identical_with_the_proof_on_or_off(run, other):
    task = building(lambda: network(gain=Fidgety()))
    for steps in (7, 12):
        metrics, _ = train(
            run, task, steps, mp.EvalSpec(eval_data()), ema_decay=0.9, config={"save_checkpoints_steps": 1}
        )
    train(other, task, 12, ema_decay=0.9, config={"probe_examples": 0})
    assert final(run) == final(other) and "probe" in metrics.result.checks
    assert not list(other.rglob("probe.*"))
    assert estimator(other, task).evaluate(eval_data()).result.checks == ("checksums", "fingerprint")


@dataclasses.dataclass
class Words:
    text: list
    pair: tuple


Pair = collections.namedtuple("Pair", "rows target")


def test_the_probe_takes_nested_batches_unequal_tensors_and_strings(run):
    def collate(examples):
        rows = [x.expand(int(y) + 1, 8) for x, y in examples]
        return {"words": Words(["é" * int(y) for _, y in examples], Pair(rows, torch.stack([y for _, y in examples])))}

    def loss(self, model, batch):
        words = batch["words"]
        x = torch.stack([rows.sum(0) + len(text) for rows, text in zip(words.pair.rows, words.text, strict=True)])
        return F.cross_entropy(model(x), words.pair.target)

    def task(build):
        return task_with(build_model=lambda self: build(), loss=loss, build_metrics=lambda self: {})

    data = lambda: mp.Batches(points(), 8, collate_fn=collate)  # noqa: E731
    assert "probe" in train(run, task(network), evals=mp.EvalSpec(data), data=data)[0].result.checks
    with pytest.raises(mp.MismatchError, match="`act`"):
        estimator(run, task(lambda: network(act=nn.Tanh()))).evaluate(data)


def test_a_batch_that_cannot_be_stored_costs_the_probe_and_not_the_run(run, caplog):
    data = lambda: [[*batch, object()] for batch in eval_data()()]  # noqa: E731
    metrics, _ = train(run, evals=mp.EvalSpec(data), data=data)
    assert "will have no probe" in caplog.text and metrics.result.checks == ("checksums", "fingerprint")


def test_no_export_holds_the_probes_examples(run):
    train(run, evals=mp.EvalSpec(eval_data(), exporters=mp.LatestExporter()))
    example = points().tensors[0][0].numpy().tobytes()
    holders = {file.relative_to(run).as_posix() for file in run.rglob("*.*") if example in file.read_bytes()}
    assert holders == {f"checkpoints/{step}/{probe.PART}.safetensors" for step in on_disk(run)}


def test_every_file_of_a_run_is_safetensors_json_or_events_and_a_copy_of_it_works(run, other):
    train(run, evals=mp.EvalSpec(eval_data(), exporters=mp.BestExporter()), ema_decay=0.5)
    for file in (file for file in run.rglob("*") if file.is_file() and "tfevents" not in file.name):
        assert (
            load_file(file)
            if file.suffix == ".safetensors"
            else json.loads(file.read_text(), parse_constant=pytest.fail)
        )
    shutil.move(run, other)
    assert mp.verify(estimator(other)).ok and train(other, steps=11, evals=mp.EvalSpec(eval_data()))[0]


class Centred(Plain):
    """Keeps state on the task, with no state_dict."""

    def __init__(self):
        self.calls, self.centre, self.norms = 0, torch.zeros(8), [nn.BatchNorm1d(8, affine=False)]
        self.helper = Helper()
        self.helper.noise = torch.Generator().manual_seed(0)

    def loss(self, model, batch):
        self.calls += 1
        self.centre.lerp_(batch[0].mean(0), 1 / self.calls)
        x = self.norms[0].train()(batch[0]) - self.norms[0].running_mean - self.centre
        x = x + torch.rand(8, generator=self.helper.noise)
        return super().loss(model, [x, batch[1]])


class ReadOnly(collections.OrderedDict):
    def update(self, *arguments):
        raise TypeError


class Helper:
    calls = 0


class Helped(nn.Module):
    def __init__(self):
        super().__init__()
        self.config, self.helper = ReadOnly(scale=0.01), Helper()
        with torch.inference_mode():
            self.table = torch.ones(2)

    def forward(self, x):
        self.helper.calls += 1
        return x + self.helper.calls * self.config["scale"]


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize(
    "task",
    [
        Centred,
        lambda: building(lambda: network(gain=Helped())),
        pytest.param(
            lambda: building(lambda: torch.jit.script(Noisy().build_model())),
            marks=pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript"),
        ),
        lambda: task_with(Noisy, loss=lambda self, model, batch: Plain().loss(model.train(), batch)),
    ],
    ids=["state on the task", "helper objects", "TorchScript", "a loss in train mode"],
)
def test_neither_the_probe_nor_evaluation_reaches_training_by_a_side_door(run, other, task):
    train(run, task(), 12, mp.EvalSpec(eval_data()), config={"on_mismatch": "warn"})
    train(other, task(), 12, config={"probe_examples": 0})
    assert final(run) == final(other) and all("probe" in result["checks"] for result in results(run))


def test_a_random_loss_does_not_excuse_wrong_outputs(run):
    loss = lambda self, model, batch: Plain().loss(model, batch) + np.random.default_rng().random()  # noqa: E731
    task = task_with(build_model=lambda self: network(), loss=loss)
    train(run, task, hooks=[Call(after_step=lambda ctx: ctx.model.gain.offset.add_(1))])
    with pytest.raises(mp.MismatchError, match="`gain`"):
        estimator(run, task).evaluate(eval_data())
