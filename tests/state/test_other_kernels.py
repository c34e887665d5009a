"""The proof where the last bits move: atomics, other kernels under fake quantisation, and TF32."""

import random

import pytest
import torch
from torch import nn

import milepost as mp
from milepost.runtime import switches
from milepost.state import probe, proof

from support import Plain, points, results, task_with, train

CPU = torch.device("cpu")


def replayed(task, trained, loaded, batch, between=lambda: None):
    recipe = {"batch": batch, "calls": "outputs"}
    saved = {**recipe, "raw": probe.run(task, trained, recipe, CPU, {})}
    between()
    claim = proof.Proof(weights="raw", fingerprint="", tensors={}, task_state=None, checks=[])
    return proof.replay(task, loaded, CPU, saved, claim), claim


class Scattered(nn.Module):
    """Adds in another order each time, whatever torch's switches say, as a library's own atomics do."""

    def __init__(self):
        super().__init__()
        self.nodes, self.head, self.gain = nn.Linear(1, 16), nn.Linear(16, 3), 1.0

    def forward(self, x):
        values, owners = self.nodes(x.reshape(-1, 1)), torch.arange(len(x)).repeat_interleave(8)
        order = random.SystemRandom().sample(range(len(values)), len(values))
        return self.head(values.new_zeros(len(x), 16).index_add_(0, owners[order], values[order])) * self.gain


def test_atomics_raise_no_alarm_and_hide_no_fault():
    batch = list(points(4).tensors)
    for _ in range(40):
        problem, claim = replayed(Plain(), model := Scattered(), model, batch)
        assert problem is None and claim.checks == ["probe"]
    problem, _ = replayed(Plain(), model, model, batch, lambda: setattr(model, "gain", 1.01))
    assert "first differ" in problem


def test_a_steady_model_is_still_held_to_the_last_bit():
    model = nn.Sequential(nn.Linear(8, 3), nn.LayerNorm(3))
    problem, _ = replayed(Plain(), model, model, list(points(4).tensors), lambda: setattr(model[1], "eps", 1.1e-5))
    assert "first differ at `1`" in problem


class Kernel(nn.Module):
    error = 0.0

    def forward(self, x):
        return x * (1 + self.error)


@pytest.mark.parametrize(("error", "sound"), [(2e-5, True), (1e-2, False)])
def test_fake_quantisation_is_proved_on_another_stack_without_its_rounding(monkeypatch, error, sound):
    pytest.importorskip("torchao")

    def build(self):
        return nn.Sequential(nn.Linear(8, 512), Kernel(), nn.Linear(512, 512), Kernel(), nn.Linear(512, 3))

    torch.manual_seed(0)
    task, batch = mp.slimmed(task_with(build_model=build), quantize="qat"), list(points(64).tensors)
    (model := task.build_model())(batch[0])
    recipe = {"batch": batch, "calls": "outputs"}
    here = probe.run(task, model, recipe, CPU, {})

    def move():
        monkeypatch.setattr(Kernel, "error", error)
        monkeypatch.setattr(torch, "__version__", type(torch.__version__)("9.0.0"))

    problem, claim = replayed(task, model, model, batch, move)
    assert (problem is None) is sound and "without fake quantisation" in claim.notes[0]
    assert probe.compare(here, probe.run(task, model, recipe, CPU, {}), probe.OTHER_STACK), "a rounding must flip"

    del here[probe.UNROUNDED]  # As a checkpoint of the first release has it.
    assert proof.replay(task, model, CPU, {**recipe, "raw": here}, claim) is None and "only the stack" in claim.notes[1]


NEWER = hasattr(torch.backends, "fp32_precision")
SETTINGS = [
    "pass",
    "torch.set_float32_matmul_precision('medium')",
    "torch.backends.cuda.matmul.allow_tf32 = True",
    "torch.use_deterministic_algorithms(True, warn_only=True)",
    *["torch.backends.fp32_precision = 'tf32'"] * NEWER,
    *["torch.backends.cuda.matmul.fp32_precision = 'tf32'"] * NEWER,
    *["torch.backends.cudnn.conv.fp32_precision = 'ieee'"] * NEWER,
]


def reading():
    """Through torch's public names alone."""
    backends = torch.backends
    if NEWER:
        owners = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul
        reduced = [owner.fp32_precision in ("tf32", "bf16") for owner in owners]
    else:
        reduced = [backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32]
    algorithms = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    return reduced, backends.cudnn.benchmark, backends.cudnn.deterministic, algorithms


@pytest.mark.parametrize("setting", SETTINGS)
def test_the_probe_has_no_tf32_and_leaves_the_switches_as_they_were(spawn, setting):
    def program():
        fresh = switches.current()
        torch.backends.cudnn.benchmark = True
        exec(setting)
        before, own = reading(), switches.current()
        for _ in range(2):
            with switches.exact(torch.device("cuda", 0)):  # The switches need no card.
                reduced, *rest = reading()
                assert not any(reduced) and rest == [False, True, (True, True)]
            assert (reading(), switches.current()) == (before, own)
        switches.apply(fresh)
        assert reading() != before
        switches.apply(own)
        assert reading() == before

    process = spawn(program)
    assert process.wait() == 0, process.output


@pytest.mark.slow
def test_a_sidecar_gets_the_trainers_switches(spawn, run):
    def program():
        exec(SETTINGS[-1])
        torch.use_deterministic_algorithms(True, warn_only=True)
        torch.backends.cudnn.benchmark = True
        expected = reading()
        train(run, steps=1, evals=mp.EvalSpec(score=lambda model: {"same": reading() == expected}, when="sidecar"))

    process = spawn(program)
    assert process.wait() == 0 and results(run)[0]["metrics"] == {"same": 1}, process.output
