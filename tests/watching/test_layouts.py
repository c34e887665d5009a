"""Which checkpoints a folder holds, and when each is whole. `test_trainers.py` has the real trainers."""

import io
import os
import pickle
from pathlib import Path

import pytest
import safetensors.torch
import torch

import milepost as mp
from milepost.watching import formats, layouts
from milepost.watching.scanner import gap


def found(folder, run, *names, **settings):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("{}" if name.endswith(".json") else name)
    paths = []
    results = mp.watch(
        folder, lambda path: paths.append(path) or {"loss": 1}, run, once=True, settle_secs=0, **settings
    )
    pairs = zip(results, paths, strict=True)
    return [(item.step, os.path.relpath(path, run / "checkpoints" / str(item.step))) for item, path in pairs]


def holds_open(path):
    return any(link.resolve() == path for link in Path("/proc/self/fd").iterdir())


def tensorflow(*prefixes):
    return [f"{prefix}.{part}" for prefix in prefixes for part in ("index", "data-00000-of-00001")]


def hugging_face(*names):
    return [f"{name}/{file}" for name in names for file in ("model.safetensors", "trainer_state.json")]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (
            [*tensorflow("ckpt-10", "ckpt-9"), "ckpt-11.index", "ckpt-12.index", "ckpt-12.data-00001-of-00002"],
            [(9, "ckpt-9"), (10, "ckpt-10")],
        ),
        (tensorflow("cp-0003.ckpt", "model.ckpt-40"), [(3, "cp-0003.ckpt"), (40, "model.ckpt-40")]),
        (
            [*hugging_face("checkpoint-100", "checkpoint-20", "tmp-checkpoint-120"), "checkpoint-110/config.json"],
            [(20, "checkpoint-20"), (100, "checkpoint-100")],
        ),
        (["checkpoint-10/model.bin", "checkpoint-9/model.bin"], [(9, "checkpoint-9"), (10, "checkpoint-10")]),
        (["checkpoint-10/training_args.bin", "checkpoint-9/model.bin"], []),
        (
            ["epoch=1-loss_step=0.35.ckpt", "epoch=2-loss_step=0.30.ckpt", "epoch=3-global_step=40.0.ckpt"],
            [
                (1, "epoch=1-loss_step=0.35.ckpt"),
                (2, "epoch=2-loss_step=0.30.ckpt"),
                (40, "epoch=3-global_step=40.0.ckpt"),
            ],
        ),
        (
            ["0.pdparams", "10.pdparams", "2.pdparams", "2.pdopt", "best_model.pdparams", "model_final.pdparams"],
            [(0, "0.pdparams"), (2, "2.pdparams"), (10, "10.pdparams"), (11, "model_final.pdparams")],
        ),
        (
            ["epoch=9-step=100.ckpt", "epoch=1-step=20-v1.ckpt", "epoch=1-step=20.ckpt", "last.ckpt", "last-v1.ckpt"],
            [(20, "epoch=1-step=20-v1.ckpt"), (100, "epoch=9-step=100.ckpt")],
        ),
        (
            ["weights.10-0.35.hdf5", "resnet50_02.keras", "epoch3.weights.h5", "resnet50.h5", ".hidden-4.keras"],
            [(2, "resnet50_02.keras"), (3, "epoch3.weights.h5"), (10, "weights.10-0.35.hdf5")],
        ),
        (
            ["epoch=1-val/loss=0.80.ckpt", "epoch=0-val/loss=0.90-val/top/5=0.1.ckpt"],
            [(0, "epoch=0-val/loss=0.90-val/top/5=0.1.ckpt"), (1, "epoch=1-val/loss=0.80.ckpt")],
        ),
        (
            [f"lightning_logs/version_{n}/checkpoints/step={step}.ckpt" for n, step in ((10, 8), (9, 8), (9, 4))],
            [
                (4, "lightning_logs/version_9/checkpoints/step=4.ckpt"),
                (8, "lightning_logs/version_10/checkpoints/step=8.ckpt"),
            ],
        ),
        (
            ["iter_800.pth", "iter_1200.pth", "best_mIoU_iter_400.pth", "best_acc_top1_iter_800.pth"],
            [(400, "best_mIoU_iter_400.pth"), (800, "iter_800.pth"), (1200, "iter_1200.pth")],
        ),
    ],
)
def test_a_layout_is_recognised_and_scored_in_the_order_of_its_steps(folder, run, names, expected):
    assert found(folder, run, *names) == expected


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("net [a]_{step}.pt", [(7, "net [a]_7.pt"), (12, "net [a]_12.pt")]),
        ("*{step}.pt", [(7, "net [a]_7.pt"), (12, "net [a]_12.pt")]),
        ("iter_{step}", [(3, "iter_3")]),
        ("iter_{step}/deep/*.bin", [(3, "iter_3/deep/w.bin")]),
    ],
)
def test_a_pattern_names_files_or_folders(folder, run, pattern, expected):
    names = ["net [a]_12.pt", "net [a]_7.pt", "net [a]_8.pt.tmp", "iter_3/deep/w.bin"]
    assert found(folder, run, *names, pattern=pattern) == expected


def test_other_files_that_look_like_a_model_are_known(folder):
    for name in ("checkpoint.tar", "final.bin", "images.tar", "model.onnx", "training_args.bin"):
        (folder / name).touch()
    assert list(layouts.weights_in(folder)) == ["checkpoint.tar", "final.bin", "model.onnx"]


def test_what_is_passed_over_is_named(folder, run, caplog):
    assert len(found(folder, run, "epoch1_batch10.keras", "epoch1_batch20.keras")) == 1
    assert "epoch1_batch10.keras and epoch1_batch20.keras both show step 1" in caplog.text
    mp.watch(folder, lambda path: {"loss": 1}, run, once=True, pattern="epoch1_btach{step}.keras")
    assert "fits the pattern" in caplog.text


@pytest.mark.parametrize(
    ("saved", "expected", "named"),
    [
        (
            {f"weights/{name}.pt": {"epoch": epoch} for name, epoch in (("epoch0", 0), ("last", -1), ("best", -1))},
            [(0, "weights/epoch0.pt"), (2, "weights/last.pt")],
            "weights/best.pt",
        ),
        ({"last.pt": {"epoch": 7}, "best.pt": {"epoch": 4}}, [(4, "best.pt"), (7, "last.pt")], None),
        (
            {"model_0000099.pth": {}, "model_final.pth": {"iteration": 149}, "inference/model_ts.pt": {}},
            [(99, "model_0000099.pth"), (149, "model_final.pth")],
            "inference/model_ts.pt",
        ),
        (
            {"model_0000099.pth": {}, "model_final.pth": {"iteration": 99}},
            [(99, "model_0000099.pth")],
            "model_final.pth",
        ),
        (
            {"checkpoint-1/model.bin": {}, "checkpoint-2/model.bin": {}, "pytorch_model.bin": {}},
            [(1, "checkpoint-1"), (2, "checkpoint-2")],
            "pytorch_model.bin",
        ),
    ],
)
def test_the_final_model_is_scored_or_named(folder, run, caplog, saved, expected, named):
    (folder / "results.csv").write_text("epoch,loss\n1,0.9\n2,0.8\n3,0.7\n")
    for name, content in saved.items():
        (folder / name).parent.mkdir(exist_ok=True)
        torch.save({**content, "name": name}, folder / name)
    assert found(folder, run) == expected
    assert f"not scored: {named}. " in caplog.text if named else "not scored" not in caplog.text


def test_a_lone_folder_waits_for_its_trainer_state_until_a_second_shows_that_none_comes(folder, run, caplog):
    def until():
        if holds_open(folder / "checkpoint-1/model.bin") and not (second := folder / "checkpoint-2").exists():
            second.mkdir()
            (second / "model.bin").write_text("2")
            return True
        return False

    assert found(folder, run, "checkpoint-1/model.bin") == []
    assert "say --pattern 'checkpoint-{step}'" in caplog.text
    results = mp.watch(folder, lambda path: {"loss": 1}, run, until=until, settle_secs=0)
    assert [result.step for result in results] == [1, 2]


@pytest.mark.parametrize("stem", ["model", "resnet50", "run_2024_05", "best-0.35", "loss0.35"])
def test_a_name_without_one_plain_step_has_none(stem):
    assert layouts.step_in(stem) is None


def test_steps_that_names_lack_are_read_from_the_files_without_unpickling(folder, run, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    for name, step in {"last.ckpt": 70_000, "epoch=1.ckpt": 300, "best.ckpt": 300}.items():
        torch.save({"trap": Trap(), "epoch": 1, "global_step": step}, folder / name)
    assert found(folder, run) == [(300, "epoch=1.ckpt"), (70_000, "last.ckpt")]
    assert (run / "checkpoints/70000/last.ckpt").stat().st_nlink == 1, "its name will be used again"
    (optimizer := tmp_path / "a.pdopt").write_bytes(
        pickle.dumps({"LR": {"last_epoch": 9000, "trap": Trap()}, "last_epoch": 12})
    )
    assert formats.paddle_epoch(optimizer) == 11
    assert not (tmp_path / "unpickled").exists()


def test_a_file_that_is_cut_short_says_so():
    torch.save({"w": torch.ones(500)}, saved := io.BytesIO())
    files = {
        "a.ckpt": saved.getvalue(),
        "a.safetensors": safetensors.torch.save({"w": torch.ones(500), "b": torch.ones(3)}),
        "a.pdparams": pickle.dumps({"w": [1.0] * 500}),
        "trainer_state.json": b'{"log": [' + b"{}," * 500 + b"{}]}\n",
    }
    for name, data in files.items():
        assert formats.ends_properly(name, io.BytesIO(data)) is not False
        for length in (20, len(data) // 2, len(data) - 2):
            assert formats.ends_properly(name, io.BytesIO(data[:length])) is False, (name, length)


@pytest.mark.parametrize(
    ("known", "present", "missed"),
    [
        ({10, 20}, {50, 60}, [30, 40]),
        ({20}, {50, 60}, [30, 40]),
        ({10, 20}, {50}, [30, 40]),
        ({10, 20}, {20, 50}, []),  # The oldest goes first, so nothing after 20 was deleted.
        ({10, 20}, {50, 80}, []),  # The interval has changed.
        ({13, 20}, {50}, []),
        (set(), {50, 60}, []),
    ],
)
def test_a_gap_is_put_down_to_missed_checkpoints_only_where_the_interval_shows_it(known, present, missed):
    assert list(gap(known, present, 50)) == missed
