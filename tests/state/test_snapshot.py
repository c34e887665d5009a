import threading

import pytest
import torch
from safetensors.torch import load_file, load_model
from torch import nn

import milepost as mp
from milepost.state.snapshot import Staging

from support import Call, Plain, eval_data, final, task_with, train


class Tied(Plain):
    def build_model(self):
        model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Linear(8, 3))
        model[2].weight = model[0].weight
        return model


@pytest.mark.parametrize("file", ["model", "ema"])
def test_a_tied_weight_is_saved_once_and_exported_under_each_name(run, other, file):
    kind = "raw" if file == "model" else "ema"
    spec = mp.EvalSpec(eval_data(), exporters=[mp.FinalExporter("final")], weights=kind)
    train(other, Tied(), 10, ema_decay=0.9)
    for steps in (7, 10):
        metrics, exports = train(run, Tied(), steps, spec, ema_decay=0.9)
    saved, model, exported = run / f"checkpoints/10/{file}.safetensors", Tied().build_model(), Tied().build_model()
    assert model.state_dict().keys() - load_file(saved).keys() == {"2.weight"}
    load_model(model, saved)
    exported.load_state_dict(load_file(f"{exports['final']}/model.safetensors"))
    assert mp.fingerprint(model) == mp.fingerprint(exported) == metrics.result.fingerprint
    assert final(run) == final(other) and not mp.diff(saved, model)


def test_only_the_same_view_of_the_same_memory_counts_as_tied():
    whole = torch.arange(8.0).view(2, 2, 2)
    tensors = {"a": whole[0], "b": whole[1], "turned": whole[0].T, "same": whole[0], "bits": whole[0].view(torch.int32)}
    copies = Staging().copy("raw", tensors)
    assert all(torch.equal(copies[name], tensor) for name, tensor in tensors.items())
    assert copies["same"] is copies["a"] and len(set(map(id, copies.values()))) == 4


def test_however_slow_the_disk_there_is_one_copy_and_it_is_not_overwritten(run, monkeypatch):
    """Each write is held until training has come to the next save, which must then wait for it."""
    from milepost.session.saver import Saver

    write, arrived, buffers, live = Saver._write, {step: threading.Event() for step in (5, 10, 15)}, [], {}
    arrived[15].set()

    def slow(self, snapshot, step, *more):
        assert arrived[step].wait(60)
        buffers.append({tensor.data_ptr() for tensor in snapshot.weights["raw"].values()})
        return write(self, snapshot, step, *more)

    def note(ctx):
        live[ctx.step] = mp.fingerprint(ctx.model)
        arrived.get(ctx.step - 5, threading.Event()).set()

    monkeypatch.setattr(Saver, "_write", slow)
    train(run, steps=15, hooks=[Call(after_step=note)])
    assert buffers == [buffers[0]] * 3
    assert [item["fingerprint"] for item in mp.status(run)["checkpoints"]] == [live[5], live[10], live[15]]


@pytest.mark.parametrize("name", ["float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"])
def test_the_rarer_float8_types_are_saved_and_proved(run, name):
    pytest.importorskip("safetensors", "0.8")

    def build(self):
        (model := Plain().build_model()).register_buffer("scales", torch.tensor([0.5, 4]).to(getattr(torch, name)))
        return model

    metrics, _ = train(run, task := task_with(build_model=build), 1, mp.EvalSpec(eval_data()))
    assert "probe" in metrics.result.checks and mp.load(run, task).scales.float().tolist() == [0.5, 4]
