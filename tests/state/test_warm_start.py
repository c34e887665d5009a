import os

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import milepost as mp

from support import Call, Noisy, final, task_with, train


def started_from(path, source, task=None, steps=1, **settings):
    seen = {}
    note = Call(start=lambda ctx: seen.update({name: item.clone() for name, item in ctx.model.state_dict().items()}))
    train(path, task or Noisy(), steps, pretrain_weights=source, hooks=[note], **settings)
    return seen


@pytest.fixture
def trained(other):
    train(other, Noisy())
    return mp.load(other, Noisy()).state_dict()


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "module._orig_mod.", "model."])
@pytest.mark.parametrize("form", ["safetensors", "pt", "nested"])
def test_files_load_whatever_wrapper_saved_them(run, tmp_path, trained, caplog, prefix, form):
    state, file = {prefix + name: tensor for name, tensor in trained.items()}, tmp_path / f"weights.{form}"
    save_file(state, file) if form == "safetensors" else torch.save(
        state if form == "pt" else {"state_dict": state, "epoch": 3}, file
    )
    assert not mp.diff(started_from(run, file), trained) and "loaded 9 of 9 tensors" in caplog.text


def test_a_run_gives_its_weights_and_resuming_wins_over_them(run, other, tmp_path, trained):
    assert not mp.diff(started_from(run, other, steps=4), trained)
    started_from(run, tmp_path / "gone.pt", steps=8)
    started_from(tmp_path / "unbroken", other, steps=8)
    assert final(run) == final(tmp_path / "unbroken")


def test_a_new_head_must_be_asked_for(run, other, trained, caplog):
    wider = task_with(build_model=lambda self: nn.Sequential(*Noisy().build_model()[:4], nn.Linear(16, 5)))
    with pytest.raises(
        mp.ConfigError, match=r"2 of another shape .*\[3, 16\] for \[5, 16\].*pretrain_ignore to \['4\.\*'\]"
    ):
        started_from(run, other, wider)
    assert not run.exists()
    state = started_from(run, other, wider, pretrain_ignore=["4.*"])
    assert (
        torch.equal(state["1.running_mean"], trained["1.running_mean"])
        and "2 ignored (4.weight, 4.bias)" in caplog.text
    )


class Runs:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: None, "does not exist"),
        (lambda path: path.mkdir(), "is not a Milepost run"),
        (lambda path: path.write_text("hello"), "cannot be read"),
        (lambda path: torch.save(nn.LSTM(2, 2).state_dict(), path), "another architecture"),
        (lambda path: torch.save({"0.weight": torch.zeros(16, 8)}, path), "7 missing"),
        (lambda path: torch.save({"\x1b[2J": torch.zeros(1)}, path), r"^[^\x1b]+\[2J[^\x1b]*$"),
        (lambda path: torch.save({"a": Runs(path.with_name("ran"))}, path), "never runs code"),
    ],
)
def test_weights_that_do_not_cover_the_model_are_refused(run, tmp_path, make, message):
    make(tmp_path / "weights.pt")
    with pytest.raises(mp.ConfigError, match=message):
        started_from(run, tmp_path / "weights.pt")
    assert not run.exists() and not (tmp_path / "ran").exists()


def test_a_hugging_face_name_is_fetched_by_its_client(run, tmp_path, trained, monkeypatch):
    save_file(trained, tmp_path / "model.safetensors")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda name, file: {"team/net": tmp_path}[name] / file)
    assert not mp.diff(started_from(run, "team/net"), trained)
    with pytest.raises(mp.ConfigError, match="could not be fetched from Hugging Face"):
        started_from(tmp_path / "typo", "team/nett")
