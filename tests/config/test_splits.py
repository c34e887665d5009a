"""Which examples a config trains, evaluates and tests on."""

import io
import itertools
import json
from pathlib import Path

import numpy as np
import polars
import pytest
from PIL import Image

from milepost.config.load import load_experiment
from milepost.errors import ConfigError

from box_files import put


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def noise(name):
    pixels = np.random.default_rng(list(name.encode())).integers(0, 255, (8, 8, 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return put(Path(name), file.getvalue())


def boxed(name, label=0):
    noise(name)
    put(Path(name.replace("images", "labels")).with_suffix(".txt"), f"{label} 0.5 0.5 0.5 0.5\n")


def loaded(task, data):
    return load_experiment(put(Path("job.yaml"), f"task: {task}\ndata: {data}\n"))


def sets(experiment):
    return [
        spec.input_fn().dataset
        for spec in (experiment.train_spec, *experiment.eval_specs, experiment.test_spec)
        if spec
    ]


def stems(experiment):
    return [sorted(Path(name).stem for name in dataset.names) for dataset in sets(experiment)]


@pytest.mark.parametrize(
    "names", [("train", "val", "test"), ("Training", "valid", "Testing"), ("seg_train", "dev", "seg_test")]
)
def test_a_roots_folders_are_splits_and_not_classes(names, caplog):
    for split in names:
        for label in ("ant", "bee"):
            noise(f"root/{split}/{label}/{split}.png")
    noise("root/spare/ant/0.png")
    experiment = loaded("images", "root")
    assert list(experiment.task.classes) == ["ant", "bee"] and stems(experiment) == [[name] * 2 for name in names]
    assert f"evaluating on {Path.cwd()}/root/{names[1]}" in caplog.text and "spare in" in caplog.text


@pytest.mark.parametrize("layout", ["root/{label}/{split}/{split}.png", "root/{split}/{split}/{label}/{split}.png"])
def test_splits_inside_the_classes_or_unpacked_twice_are_found(layout):
    for split, label in itertools.product(("train", "val"), ("ant", "bee")):
        noise(layout.format(split=split, label=label))
    experiment = loaded("images", "root")
    assert list(experiment.task.classes) == ["ant", "bee"] and stems(experiment) == [["train"] * 2, ["val"] * 2]


def test_a_splits_shards_are_read_together():
    Path("root").mkdir()
    for name in ("train-00000-of-00002", "train-00001-of-00002", "validation-00000-of-00001"):
        polars.DataFrame({"x": [1, 2], "y": [0, 1]}).write_parquet(f"root/{name}.parquet")
    assert list(map(len, sets(loaded("{kind: tabular, label: y}", "root")))) == [4, 2]


def test_a_class_may_be_called_train_and_two_training_folders_are_refused():
    for label in ("bus", "train"):
        noise(f"root/{label}/0.png")
    assert list(loaded("images", "root").task.classes) == ["bus", "train"]
    for name in ("train2014", "train2017"):
        noise(f"years/{name}/a/0.png")
    with pytest.raises(ConfigError, match="could each be the train split"):
        loaded("images", "years")
    for name in ("val", "test"):
        noise(f"rest/{name}/a/0.png")
    with pytest.raises(ConfigError, match="none is for training"):
        loaded("images", "rest")


@pytest.mark.parametrize(("task", "suffix"), [("{kind: tabular, label: y}", "csv"), ("language", "txt")])
def test_a_roots_files_are_splits(task, suffix):
    for name in ("train", "valid", "test"):
        put(Path(f"root/{name}.{suffix}"), f"x,y\n1,0\n{len(name)},1\n")
    resolved = loaded(task, "root").resolved
    for key, name in {"train": "train", "eval": "valid", "test": "test"}.items():
        assert f"  {key}: {Path.cwd()}/root/{name}.{suffix}\n" in resolved


def test_a_test_file_without_labels_is_left_for_predicting_unless_the_config_names_it(caplog):
    put(Path("root/train.csv"), "x,y\n" + "1,a\n2,b\n" * 20)
    put(Path("root/test.csv"), "x\n1\n")
    assert loaded("{kind: tabular, label: y}", "root").test_spec is None and "milepost predict" in caplog.text
    with pytest.raises(ConfigError, match="no column 'y'"):
        loaded("{kind: tabular, label: y}", "{train: root/train.csv, test: root/test.csv}")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("train: ../a/images\nval: ../b/images\ntest: ../c/images", ["a", "b", "c"]),
        ("path: ../set\ntrain: [a/images, c/images]\nval: b/images\ntest:", ["ac", "b"]),
        ("path: /another/machine\ntrain: listed.txt\nval: b", ["cd", "b"]),
    ],
)
def test_a_yolo_data_file_takes_in_what_it_names_and_is_a_config(text, expected, caplog):
    for name in "abcd":
        boxed(f"set/{name}/images/{name}.png")
    put(Path("set/listed.txt"), "./c/images/c.png\n./d/images/d.png\n")
    file = put(Path("set/data.yaml"), f"{text}\nnames: {{0: cup}}\n")
    for experiment in (load_experiment(file), loaded("detection", "set"), loaded("detection", file)):
        assert stems(experiment) == list(map(list, expected))
    assert "are trained on" not in caplog.text
    experiment.task.read_data(str(file), "train")
    assert "all of them are trained on" in caplog.text


@pytest.mark.parametrize("task", ["images", "detection"])
def test_the_hold_out_is_seeded_and_leaves_every_class_in_training(task):
    for index in range(40):
        label = index % 2 if index >= 10 else 2 + index
        noise(f"set/{label}/{index}.png") if task == "images" else boxed(f"set/images/{index}.png", label)
    drawn = [stems(loaded(task, f"{{train: {{path: set, split_seed: {seed}}}}}")) for seed in (0, 0, 1)]
    for training, held in drawn:
        assert sorted(map(int, training + held)) == list(range(40)) and 3 <= len(held) <= 8
        assert min(map(int, held)) >= 10, "the only image of its class"
    assert drawn[0] == drawn[1] != drawn[2]


def test_a_tables_hold_out_leaves_every_class_in_training():
    put(
        Path("t.csv"),
        "x,y\n" + "".join(f"{row % 7},{f'rare{row}' if row % 5 == 0 else 'usual'}\n" for row in range(100)),
    )
    experiment = loaded("{kind: tabular, label: y}", "t.csv")
    assert len(experiment.task.classes) == 21 and sum(map(len, sets(experiment))) == 100


def test_examples_that_training_sees_too_are_counted(caplog):
    for name in ("a/0", "b/1", "a/2"):
        noise(f"root/train/{name}.png")
    noise("root/val/b/new.png")
    put(Path("root/val/a/copy.png"), Path("root/train/a/0.png").read_bytes())
    loaded("images", "root")
    put(Path("a.csv"), "x,y\n1,a\n2,b\n3,a\n")
    put(Path("b.csv"), "y,x\nb,2.0\na,1\nb,3\n")
    loaded("{kind: tabular, label: y}", "{train: a.csv, eval: null, test: b.csv}")
    assert (
        "1 of the 2 images of `eval` are in the training" in caplog.text and "2 of the 3 rows of `test`" in caplog.text
    )


def test_a_roots_arrays_are_splits_for_a_task_without_a_reader(caplog):
    Path("root").mkdir()
    for name, start in {"train": 0, "val": 4}.items():
        np.savez(f"root/{name}.npz", np.arange(start, start + 6.0)[:, None], np.zeros(6))
    put(Path("mine.py"), "from support import Plain\n")
    assert len(loaded("mine.py:Plain", "root").eval_specs) == 1 and "2 of the 6 examples of `eval`" in caplog.text


def test_json_lines_give_their_texts_and_never_their_braces():
    put(Path("t.jsonl"), json.dumps({"text": "caf\xe9\nbar", "id": 7}) + "\n")
    put(Path("t.txt"), json.dumps({"body": "tea"}) + "\n")
    assert set(map(chr, loaded("language", "t.jsonl").task.characters)) == set("caf\xe9\nbar")
    with pytest.raises(ConfigError, match="keys are body, and the option `field`"):
        loaded("language", "t.txt")
    assert set(map(chr, loaded("language", "{train: {path: t.txt, field: body}}").task.characters)) == set("tea\n")


def test_a_run_keeps_the_recipe_that_it_began_under(cli, monkeypatch):
    from milepost.tasks.tabular.task import Tabular

    put(Path("t.csv"), "x,y\n" + "1,a\n2,b\n" * 10)
    put(Path("job.yaml"), "task: {kind: tabular, label: y}\ndata: t.csv\ntrain: {max_steps: 1}\neval: {exporters: []}")
    assert cli("train", "job.yaml")[0] == 0
    today = Tabular.defaults
    monkeypatch.setattr(Tabular, "defaults", lambda task: today(task) | {"optimizer": {"name": "sgd", "lr": 9}})
    for settings, name in (({}, "adamw"), ({"overwrite": True}, "sgd"), ({"model_dir": "new"}, "sgd")):
        assert load_experiment(Path("job.yaml"), **settings).train_spec.optimizer.name == name
