"""Everything on an accelerator: the simulated one in `make test`, and CUDA in `make test-gpu`."""

import contextlib
import functools
import json
import os
import runpy
import shutil
import time
from pathlib import Path

import pytest
import simulated_device
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn

import milepost as mp
from milepost.cli.main import main
from milepost.runtime import devices
from milepost.tasks import BUILT_IN

from detectors import saved_transformer, squares
from support import (
    Augmented,
    Call,
    Crash,
    Noisy,
    Plain,
    at_step,
    crash,
    estimator,
    eval_data,
    final,
    on_disk,
    points,
    results,
    task_with,
    train,
    train_data,
)
from tiny_models import PAIRS, published

PROGRAM = Path(__file__).parents[1] / "released/tasks_program.py"
CONFIGS = {
    "text": "task: {kind: text, model: bert, text: prompt, label: completion}\n"
    "data: {train: pairs.csv, eval: pairs.csv}\n",
    "lora": "task: {kind: language, model: chat, lora: {}, generate: [exact_match, bleu], new_tokens: 3}\n"
    "data: {train: pairs.csv, eval: pairs.csv}\n",
    "tabm": "task: {kind: tabular, label: two}\ndata: {train: data/table.csv, eval: data/table.csv}\n",
    **{
        name: f"task: {{kind: detection, model: {model}, size: 64}}\ndata: {{train: boxes, eval: boxes}}\n"
        for name, model in (("yolo", "yolo, backbone: test_resnet, pretrained: false"), ("d_fine", "./published"))
    },
}
"""For what the program has no config for."""


@pytest.fixture(params=["sim", pytest.param("cuda", marks=pytest.mark.gpu)])
def on_device(request, spawn, tmp_path):
    """Calls a function with the device's name, in a process of its own."""
    name = request.param

    def call(function):
        def inside():
            os.chdir(tmp_path)
            if name == "sim":
                simulated_device.install()
            function(name)

        process = spawn(inside)
        assert process.wait(400) == 0, process.output

    if name == "sim" and not simulated_device.POSSIBLE:
        pytest.skip("this torch cannot register a device from Python")
    return call


def exactly(device, **more):
    return {"device": device, "deterministic": True, **more}


def command(*words):
    with pytest.raises(SystemExit) as ended:
        main(list(map(str, words)))
    assert not ended.value.code, words


def test_the_device_is_found_and_is_strict(on_device):
    @on_device
    def _(device):
        assert devices.choose_device("auto") == devices.choose_device(device) == torch.device(device, 0)
        with pytest.raises(mp.ConfigError, match=f"{device}:99 is not available"):
            devices.choose_device(f"{device}:99")
        own = torch.ones(2, device=device)
        for mixed in (lambda: own + torch.ones(2), lambda: torch.stack([own.sum(), torch.ones(())])):
            with pytest.raises(RuntimeError, match="same device"):
                mixed()
        for read in (own.cpu, own.tolist, own.sum().item, own.nonzero, lambda: own[own > 0]):
            with pytest.raises((AssertionError, RuntimeError), match="synchroniz"), without_reads(device):
                read()


def test_tied_layers_stay_tied_there(on_device, run):
    def build_model(self):
        first, second = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)
        second.weight = first.weight
        return torch.nn.Sequential(first, second, Plain().build_model())

    @on_device
    def _(device):
        task = task_with(build_model=build_model)
        train(run, task, 3, mp.EvalSpec(eval_data(), device="cpu"), config={"device": device})
        model = mp.load(run, task, device=device)
        assert model[0].weight is model[1].weight and "probe" in results(run)[-1]["checks"]


@pytest.mark.parametrize(
    "precision", ["fp32", pytest.param("bf16", marks=pytest.mark.slow), pytest.param("fp16", marks=pytest.mark.slow)]
)
def test_a_task_resumes_exactly_and_is_proved_there_and_on_the_cpu(on_device, run, other, precision):
    @on_device
    def _(device):
        settings = {"config": exactly(device), "precision": precision, "ema_decay": 0.9, "clip_norm": 1.0}
        evals = [mp.EvalSpec(eval_data(), name="own"), mp.EvalSpec(eval_data(), name="cpu", device="cpu")]
        train(other, Noisy(), 10, **settings)
        for steps in (3, 10):
            metrics, _ = train(run, Noisy(), steps, evals, **settings)
        assert final(run) == final(other) and metrics["cpu"] == pytest.approx(metrics["own"], abs=1e-4)
        assert metrics["own"].result.device == f"{device}:0" and not metrics["own"].result.notes
        assert "probe" in metrics["cpu"].result.checks and "probe" in metrics["own"].result.checks

        trained, x = estimator(run, Noisy(), device=device), points(37, 1).tensors[0]
        expected = mp.load(trained.export(), Noisy())(x)
        assert torch.allclose(torch.stack(list(trained.predict(eval_data()))), expected, atol=1e-4)
        assert torch.allclose(mp.load(run, Noisy(), device=device)(x.to(device)).cpu(), expected, atol=1e-4)


def test_a_session_resumes_exactly(on_device, run, other):
    @on_device
    def _(device):
        def score(model):
            x, y = (column.to(device) for column in points().tensors)
            return {"accuracy": model(x).argmax(1) == y}

        def fit(path, steps):
            torch.manual_seed(0)
            model = Noisy().build_model().to(device)
            adam = torch.optim.Adam(model.parameters())
            config = mp.RunConfig(path, deterministic=True, save_checkpoints_steps=100, log_step_count_steps=100)
            with mp.Session(config, model, state={"adam": adam}, evaluate=mp.EvalSpec(score=score)) as session:
                for x, y in session.batches(mp.Batches(points(), 8, shuffle=True), max_steps=steps):
                    adam.zero_grad()
                    (loss := F.cross_entropy(model(x.to(device)), y.to(device))).backward()
                    adam.step()
                    session.log(loss=loss)
                    reads.append(simulated_device.backend.reads)
            return session.metrics

        reads = []
        unbroken = fit(other, 10)
        assert len(set(reads[1:])) == 1
        assert [fit(run, steps) for steps in (3, 10)][1] == unbroken and final(run) == final(other)
        assert "probe" in results(run)[-1]["checks"]


@contextlib.contextmanager
def without_reads(device):
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    before = simulated_device.backend.reads
    try:
        yield
    finally:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")
    assert simulated_device.backend.reads == before, "the host synchronized with the device"


def test_the_loop_reads_nothing_back_between_log_lines(on_device, tmp_path):
    @on_device
    def _(device):
        def watch(ctx):
            ctx.log("own", ctx.loss)
            if ctx.step == 7:
                watching.enter_context(without_reads(device))
            if ctx.step == 9:
                time.sleep(0.3)  # So that the loop also polls the run while it is watched.
            if ctx.step == 11:
                watching.close()

        sources = [
            train_data(micro_batches=2),
            lambda: mp.Batches(tuple(column.to(device) for column in points().tensors), 8),
            lambda: mp.Batches(Augmented(64), 8),
            lambda: list(mp.Batches(points(), 8)),
        ]
        config = {"device": device, "save_checkpoints_steps": 1000, "log_step_count_steps": 6, "save_summary_steps": 6}
        for number, data in enumerate(sources):
            settings = {"clip_norm": 1.0, "ema_decay": 0.9} if number % 2 else {}
            go = functools.partial(train, tmp_path / str(number), Noisy(), data=data, config=config, **settings)
            go(2)  # The looks must fall on log lines after a resume too.
            with contextlib.ExitStack() as watching:
                go(12, hooks=[Call(after_step=watch)])
            assert on_disk(tmp_path / str(number)) == [2, 12]


class Centred(Plain):
    """Holds a module, state from the start, state that is made later, and state that must stay on the host."""

    def __init__(self):
        self.criterion = nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3]))
        self.state = {"offset": torch.zeros(3), "generator": torch.Generator().get_state()}

    def loss(self, model, batch):
        torch.Generator().set_state(self.state["generator"])
        output = model(batch[0]) + self.state["offset"] - self.state.get("centre", 0)
        if model.training:
            self.state["centre"] = output.detach().mean(0)
            self.state["seen"] = self.state.get("seen", 0) + batch[1].cpu().bincount(minlength=3)
        return self.criterion(output, batch[1])

    def state_dict(self):
        return dict(self.state)

    def load_state_dict(self, state):
        self.state = dict(state)


def test_what_a_task_holds_follows_the_model(on_device, run, other):
    @on_device
    def _(device):
        evals = [mp.EvalSpec(eval_data(), name="own"), mp.EvalSpec(eval_data(), name="cpu", device="cpu")]
        train(other, Centred(), 10, config=exactly(device))
        for steps in (3, 10):
            metrics, _ = train(run, Centred(), steps, evals, config=exactly(device))
        assert final(run) == final(other) and metrics["own"] == pytest.approx(metrics["cpu"], abs=1e-4)

        on_the_cpu, _ = train("cpu", Centred(), 3, mp.EvalSpec(eval_data()))
        moved = estimator("cpu", task := Centred(), device=device).evaluate(eval_data(), name="moved")
        assert moved == pytest.approx(on_the_cpu, abs=1e-4) and task.criterion.weight.is_cpu


def test_state_that_hooks_and_tasks_keep_in_other_ways_is_on_the_device_too(on_device, run, other):
    class Sum(mp.Hook):
        total = 0

        def after_step(self, ctx):
            self.total = ctx.loss if ctx.step == 1 else torch.stack([self.total, ctx.loss]).sum()

        def state_dict(self):
            return {"total": self.total}

        def load_state_dict(self, state):
            self.total = state["total"]

    class Learning(Plain):
        criterion = nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 3.0]))

        def __init__(self):
            self.shift, self.scale = torch.ones(3), nn.PReLU(3)
            self.seen = torchmetrics.Accuracy("multiclass", num_classes=3, validate_args=False)

        def build_optimizer(self, model):
            return torch.optim.SGD([*model.parameters(), *self.scale.parameters()], 0.1)

        def loss(self, model, batch):
            self.seen.update(logits := self.scale(model(batch[0]) - self.shift), batch[1])
            return self.criterion(logits, batch[1])

        def state_dict(self):
            return {"shift": self.shift, "scale": self.scale.state_dict()}

        def load_state_dict(self, state):
            self.shift.copy_(state["shift"])
            self.scale.load_state_dict(state["scale"])

    @on_device
    def _(device):
        for steps in (3, 10):
            train(run, Learning(), steps, mp.EvalSpec(eval_data(), device="cpu"), config=exactly(device), hooks=[Sum()])
        train(other, Learning(), 10, config=exactly(device))
        assert final(run) == final(other)


def test_losses_from_the_host_are_logged_beside_the_devices(on_device, run, other):
    @on_device
    def _(device):
        def loss(self, model, batch):
            return torch.tensor(0.0) if model.training and self.empty else Plain().loss(model, batch)

        train(run, steps=4, freeze_last_steps=2, config={"device": device})
        task = task_with(loss=loss, empty=False)
        train(other, task, 4, hooks=[at_step(2, lambda _: setattr(task, "empty", True))], config={"device": device})
        assert on_disk(run) == on_disk(other) == [4]


def test_an_evaluation_stays_within_its_limit_and_gives_the_memory_back(on_device, run):
    @on_device
    def _(device):
        class Hungry(nn.Linear):
            def forward(self, x):
                if not self.training:
                    torch.empty(len(x), 2**22, device=x.device)
                return super().forward(x)

        task, own = task_with(build_model=lambda self: Hungry(8, 3)), torch.get_device_module(device)
        train(run, task, config={"device": device})
        before, sizes = own.memory_reserved(), []
        hook = Call(after_step=lambda ctx: sizes.append(len(ctx.batch[0])))
        estimator(run, task, device=device).evaluate(eval_data(301, 128), memory_limit="400MB", hooks=[hook])
        assert max(sizes) == 16 and results(run)[0]["examples"] == 301
        assert own.memory_reserved() <= before and own.get_per_process_memory_fraction(0) == 1


class HiddenDropout(nn.Module):
    """As cuDNN's for an RNN: it has a generator of its own, seeded from the device's whenever that has been set."""

    def forward(self, x):
        if not self.training:
            return x
        if getattr(simulated_device.backend, "hidden", None) is None:
            seed = torch.empty((), dtype=torch.long, device=x.device).random_().item()
            simulated_device.backend.hidden = torch.Generator().manual_seed(seed)
        return x * torch.rand(x.shape, generator=simulated_device.backend.hidden).to(x.device)


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x[None])[0][0]


def test_a_deterministic_run_with_recurrent_dropout_does_not_depend_on_its_saves(on_device, run, other):
    @on_device
    def _(device):
        def build(self):
            return (
                Recurrent(8, 3, 2, dropout=0.5) if device == "cuda" else nn.Sequential(nn.Linear(8, 3), HiddenDropout())
            )

        def set_rng_state(state, device=None):
            backend.generator.set_state(state)
            backend.hidden = None

        backend = simulated_device.backend
        backend.set_rng_state = set_rng_state
        train(other, task_with(build_model=build), 8, config=exactly(device, save_checkpoints_steps=100))
        backend.hidden = None
        with pytest.raises(Crash):
            train(run, task_with(build_model=build), 8, hooks=[at_step(7, crash)], config=exactly(device))
        train(run, task_with(build_model=build), 8, config=exactly(device))
        assert final(run) == final(other)


def test_a_replay_that_differs_accuses_only_a_deterministic_run(on_device, run, other):
    @on_device
    def _(device):
        def wobble(ctx):
            ctx.model[0].bias.data.add_(1e-3 * (1 + int.from_bytes(os.urandom(4)) / 2**32))

        spec = mp.TrainSpec(train_data(), 2, [Call(after_step=wobble)])
        for path, deterministic in ((run, False), (other, True)):
            own = estimator(path, device=device, deterministic=deterministic, save_checkpoints_steps=1)
            mp.train_and_evaluate(own, spec, None)
            verdict = mp.verify(own, spec, replay=True).verdicts[-1]
            assert bool(verdict.problem) is deterministic is ("run.deterministic" not in "".join(verdict.notes))
            assert ("replay" in verdict.checks) is deterministic


@pytest.mark.parametrize("whole", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_every_built_in_task_trains_resumes_and_predicts_even_without_doubles(on_device, whole):
    """`whole` adds the other families of models, and an export of each."""

    @on_device
    def _(device):
        program = runpy.run_path(str(PROGRAM))
        program["write_data"](Path("data"))
        for name in ("bert", "chat"):
            shutil.copytree(published(name), name)
        squares(Path("boxes"))
        saved_transformer("published", "d_fine")
        Path("pairs.csv").write_text("".join(f"{','.join(row)}\n" for row in (PAIRS[0], *map(dict.values, PAIRS))))
        for kind in {**BUILT_IN, **CONFIGS} if whole else BUILT_IN:
            simulated_device.backend.doubles = kind == "d_fine"  # transformers avoids them only on a device named mps.
            config = (program["CONFIGS"] | CONFIGS)[kind] + f"run: {{device: '{device}', probe_examples: 1}}\n"
            Path(f"{kind}.yaml").write_text(config + "eval: {exporters: []}\n")
            for steps in (1, 2):
                command("train", f"{kind}.yaml", "--model-dir", kind, "-o", f"train.max_steps={steps}")
            last = results(kind)[-1]
            assert (last["step"], last["device"], last["checks"][-1]) == (steps, f"{device}:0", "probe"), kind
            command("predict", kind, config.partition("eval: ")[2].partition("}")[0], "--output", f"{kind}.jsonl")
            assert Path(f"{kind}.jsonl").read_text()
            assert mp.load(kind) is not None
            if whole:
                command("export", kind, "--output", f"{kind}-export")
                assert "model.onnx" in json.loads(Path(f"{kind}-export/metadata.json").read_text())["files"]


@pytest.mark.slow
def test_slimming_ends_in_an_export(on_device, tmp_path):
    @on_device
    def _(device):
        def build(self):
            layers = nn.Unflatten(1, (2, 2, 2)), nn.Conv2d(2, 16, 1), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten()
            return nn.Sequential(*layers, nn.Linear(64, 3))

        go = functools.partial(train, steps=4, evals=mp.EvalSpec(eval_data()), config={"device": device})
        go(original := str(tmp_path / "original"), task := task_with(build_model=build), steps=40)
        ways = {
            "pruned": {"prune": {"ratio": 0.5}, "quantize": "qat", "distill": {"teacher": original}},
            "sparse": {"sparsify": {"ratio": 0.5}, "quantize": "ptq"},
        }
        for name, settings in ways.items():
            metrics, _ = go(name, mp.slimmed(task, original=original, **settings))
            assert "probe" in metrics.result.checks and Path(name, "export/slim/4/model.onnx").exists()


@pytest.mark.slow
def test_a_sidecar_on_the_same_device_gives_the_inline_results(on_device, run, other):
    @on_device
    def _(device):
        class Installing(Noisy):
            def __reduce__(self):
                return (lambda: (device == "sim" and simulated_device.install(), Noisy())[1]), ()

        torch.set_float32_matmul_precision("high")
        for path, when in ((run, "sidecar"), (other, "inline")):
            train(path, Installing(), 10, mp.EvalSpec(eval_data(), when=when), config=exactly(device))
        beside, inline = (
            [(item["metrics"], item["device"], item["notes"]) for item in results(path)] for path in (run, other)
        )
        assert beside == inline and len(inline) == 2
