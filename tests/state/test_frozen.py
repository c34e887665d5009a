import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

import milepost as mp
from milepost.run.checkpoints import Checkpoint
from milepost.session import saver

from support import Tuned, at_step, estimator, eval_data, final, fingerprints, flip_byte, points, scores, train

ONCE = {"save_frozen_once": True}


def go(path, steps=10, config=ONCE, **settings):
    evaluation = mp.EvalSpec(eval_data(), exporters=mp.LatestExporter("latest"))
    return train(path, Tuned(), steps, evaluation, config=config, ema_decay=0.9, **settings)


def stored(run, step, file="model"):
    return safetensors.torch.load_file(run / "checkpoints" / str(step) / f"{file}.safetensors")


def shared(run):
    return list((run / "frozen_tensors").iterdir())


def test_only_what_trains_is_saved_and_it_is_the_same_model(run, other):
    go(other, config={})
    go(run, 5)
    go(run)
    assert fingerprints(run) == fingerprints(other) and scores(run) == scores(other)
    assert set(stored(run, 10)) == set(stored(run, 10, "ema")) == {"2.weight", "2.bias"} and len(stored(other, 10)) == 4
    assert len(shared(run)) == 1 and len(safetensors.torch.load_file(run / "export/latest/10/model.safetensors")) == 2
    assert mp.fingerprint(mp.load(run / "export/latest", Tuned())) == mp.fingerprint(mp.load(other, Tuned()))
    formats = [json.loads((path / "checkpoints/10/manifest.json").read_text())["format"] for path in (run, other)]
    assert formats == [2, 1]


@pytest.mark.parametrize(
    "change",
    [lambda weight: weight.data[3, 2].add_(1e-3), lambda weight: weight.requires_grad_()],
    ids=["one element", "thawed"],
)
def test_a_frozen_tensor_that_changes_is_saved(run, other, change):
    hooks = [at_step(7, lambda ctx: change(ctx.model[0].weight))]
    go(run, hooks=hooks)
    go(other, config={}, hooks=hooks)
    assert "0.weight" not in stored(run, 5) and "0.weight" in stored(run, 10) and "0.bias" not in stored(run, 10)
    assert final(run)[1][0] == final(other)[1][0] == mp.fingerprint(mp.load(run, Tuned(), weights="raw"))


def test_an_evaluator_reads_the_base_once(run, monkeypatch):
    train(run, Tuned(), 15, mp.EvalSpec(eval_data(), when="external"), config=ONCE)
    folders, opened = [], Checkpoint.on_disk
    monkeypatch.setattr(Checkpoint, "on_disk", lambda self, file: folders.append(self.folder) or opened(self, file))
    mp.evaluate_run(estimator(run, Tuned()), mp.EvalSpec(eval_data()), follow=False)
    assert len(scores(run)) == 3 and folders.count("frozen_tensors") == 1


def test_a_copied_run_resumes_and_an_export_outside_it_is_whole(run, other, tmp_path):
    go(other, 15)
    go(run, config=ONCE | {"keep_checkpoint_max": 1})
    outside = estimator(run, Tuned()).export(tmp_path / "outside")
    expected = mp.fingerprint(mp.load(run, Tuned()))
    lone, copy = shutil.copytree(run / "checkpoints/10", tmp_path / "lone"), shutil.copytree(run, tmp_path / "copy")
    shutil.rmtree(run)
    go(copy, 15, ONCE | {"keep_checkpoint_max": 1})
    assert final(copy) == final(other) and mp.fingerprint(mp.load(outside, Tuned())) == expected
    with pytest.raises(mp.MilepostError, match="lacks its frozen tensors"):
        mp.load(lone, Tuned())


def test_the_setting_may_change_and_a_base_goes_with_the_last_that_names_it(run, other):
    go(other, 25, {})
    for steps, once in ((5, False), (10, True), (15, False)):
        train(run, Tuned(), steps, config={"save_frozen_once": once, "keep_checkpoint_max": 1}, ema_decay=0.9)
    (run / "frozen_tensors" / "notes.txt").write_text("mine")
    (run / "frozen_tensors" / f"{'0' * 32}.safetensors").write_text("left by a killed run")
    go(run, 25)
    assert final(run) == final(other) and sorted(file.suffix for file in shared(run)) == [".safetensors", ".txt"]


def test_damage_to_the_base_is_found(run):
    go(run)
    flip_byte(*shared(run))
    assert all("frozen_tensors" in verdict.problem for verdict in mp.verify(estimator(run, Tuned())).verdicts)
    before = fingerprints(run)
    with pytest.raises(mp.MilepostError, match="frozen_tensors"):
        go(run, 15)
    assert fingerprints(run) == before


def test_it_is_suggested_only_where_it_would_save_much(run, other, tmp_path, caplog, monkeypatch):
    train(run, Tuned(), 1)
    monkeypatch.setattr(saver, "_WORTH_SHARING", 1000)
    train(other, Tuned(), 1, config={"save_frozen_once": False})
    assert "save_frozen_once" not in caplog.text
    train(tmp_path / "third", Tuned(), 1)
    assert "save_frozen_once stores them once" in caplog.text


def test_a_loop_of_ones_own_shares_its_base(run, other):
    def loop(path, steps):
        torch.manual_seed(0)
        model = Tuned().build_model()
        optimizer = torch.optim.Adam(model[2].parameters())
        config = mp.RunConfig(path, save_checkpoints_steps=3, **ONCE)
        with mp.Session(config, model, state={"optimizer": optimizer}) as session:
            for x, y in session.batches(mp.Batches(points(), 8), max_steps=steps):
                optimizer.zero_grad()
                F.cross_entropy(model(x), y).backward()
                optimizer.step()
        return mp.fingerprint(model)

    loop(run, 3)
    assert loop(run, 6) == loop(other, 6) == mp.fingerprint(mp.load(run, model=Tuned().build_model()))
    assert set(stored(run, 6)) == {"2.weight", "2.bias"}


@pytest.mark.parametrize("distribute", ["ddp", "fsdp"])
def test_two_ranks_share_a_base_and_resume(jobs, run, other, distribute):
    config = {"train_distribute": distribute}

    def all_three():
        go(other, config=config)
        go(run, 5, config | ONCE)
        go(run, 10, config | ONCE)

    jobs.run(2, all_three)
    assert fingerprints(run) == fingerprints(other) and scores(run) == scores(other) and len(shared(run)) == 1
    saved = {name for file in Path(run).glob("checkpoints/10/model*") for name in safetensors.torch.load_file(file)}
    assert saved == {"2.weight", "2.bias"} and isinstance(mp.load(run, Tuned()), nn.Sequential)
