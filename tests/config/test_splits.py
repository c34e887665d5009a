"""Which examples a config trains, evaluates and tests on."""

import io
import itertools
import json
from pathlib import Path

import numpy as np
import polars
import pytest
from PIL import Image

from milepost.cli.evaluations import chosen_evaluations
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
    for settings, name in (({}, "muon_adamw"), ({"overwrite": True}, "sgd"), ({"model_dir": "new"}, "sgd")):
        assert load_experiment(Path("job.yaml"), **settings).train_spec.optimizer.name == name


def photos(*folders):
    for folder, index in itertools.product(folders, range(2)):
        noise(f"{folder}/{index}.png")


def folders(experiment):
    return [{Path(name).parent.relative_to(Path.cwd()).as_posix() for name in own.names} for own in sets(experiment)]


@pytest.mark.parametrize("top", ["root", "root/unzipped/set"])
def test_trainval_trains_without_the_test_set_also_below_the_root(top, caplog):
    for name in ("trainval", "test", "spare"):
        boxed(f"{top}/images/{name}/{name}.png")
    assert stems(loaded("detection", "root")) == [["trainval"], ["test"]] and "spare in" in caplog.text
    boxed(f"{top}/images/train/train.png")
    assert stems(loaded("detection", "root"))[0] == ["train"]


def test_two_sets_with_splits_are_not_pooled():
    for year, split in itertools.product(("2007", "2012"), ("train", "val")):
        boxed(f"root/{year}/{split}/images/0.png")
    with pytest.raises(ConfigError, match="each have their own splits"):
        loaded("detection", "root")


def test_a_data_file_from_another_machine_with_no_names_and_an_unlabelled_test_split(caplog):
    boxed("set/train/images/a.png"), boxed("set/val/images/b.png"), noise("set/test/images/c.png")
    text = "".join(f"{split}: /content/ds/{split}/images\n" for split in ("train", "val", "test"))
    experiment = load_experiment(put(Path("set/data.yaml"), f"{text}nc: 2\n"))
    assert stems(experiment) == [["a"], ["b"]] and list(experiment.task.classes) == ["0", "1"]
    assert "has no labels" in caplog.text and "/content/ds/train/images as" in caplog.text


@pytest.mark.parametrize("names", [("train", "test1"), ("train_dir", "val_dir"), ("train-001", "test-001")])
def test_numbered_and_suffixed_folders_are_splits(names):
    photos(*(f"root/{split}/{label}" for split in names for label in "ab"))
    assert folders(loaded("images", "root")) == [{f"root/{name}/a", f"root/{name}/b"} for name in names]


@pytest.mark.parametrize(
    ("names", "doubt"),
    [
        (["bus", "freight_train", "passenger_train"], None),
        (["train_a", "val_a"], "named like splits"),
        (["day/a", "day/b", "night/a", "night/b"], "each hold the folders a, b"),
    ],
)
def test_classes_are_named_and_doubted_where_they_may_be_splits(names, doubt, caplog):
    photos(*(f"root/{name}" for name in names))
    classes = sorted({name.partition("/")[0] for name in names})
    assert list(loaded("images", "root").task.classes) == classes and f"are {', '.join(classes)}" in caplog.text
    assert doubt in caplog.text if doubt else "WARNING" not in caplog.text


@pytest.mark.parametrize("data", ["root", "{train: {path: root, labels: root/labels.csv}}"])
def test_test_images_take_neither_trainings_labels_nor_a_sample_submission(data, caplog):
    photos("root/train", "root/test")
    for name in ("labels.csv", "test/sample_submission.csv"):
        put(Path("root", name), "id,label\n0,a\n1,b\n")
    experiment = loaded("images", data)
    assert experiment.test_spec is None and f"from {Path.cwd()}/root/labels.csv" in caplog.text
    experiment.task.read_data("root", "predict")
    assert "all of them are predicted on" in caplog.text


def test_a_table_labels_images_in_subfolders_and_gives_their_splits(caplog):
    splits = ["train", "train", "train", "valid", "test", "spare"]
    for index in range(6):
        noise(f"root/part{index // 3}/{index}.png")
    rows = "".join(f"行{index % 2},{index},{split}\n" for index, split in enumerate(splits))
    put(Path("root/meta.csv"), f"dx,id,split\n{rows}".encode("gbk"))
    assert list(loaded("images", "root").task.classes) == ["part0", "part1"] and "meta.csv is not used" in caplog.text
    experiment = loaded("images", "{train: {path: root, label: dx, encoding: gbk}}")
    assert stems(experiment) == [["0", "1", "2"], ["3"], ["4"]] and "has 'spare'" in caplog.text
    assert len(experiment.task.read_data("root/meta.csv", "predict")) == 6
    assert experiment.task.input_columns("root/meta.csv", ["dx"])["dx"][0] == "行0"


def test_tables_that_a_root_leaves_out_are_named(caplog):
    for name in ("a/train/1.csv", "a/train/2.csv", "a/train/3.tsv", "b/train.csv", "b/train_extra.csv"):
        put(Path(name), "x,y\n" + "1,a\n2,b\n" * 9)
    loaded("{kind: tabular, label: y}", "a"), loaded("{kind: tabular, label: y}", "b")
    assert "3.tsv in" in caplog.text and "train_extra.csv in" in caplog.text and caplog.text.count("not used") == 1


@pytest.mark.parametrize(("values", "counted"), [(60, True), (4, False)])
def test_rows_are_shared_whatever_their_ids_unless_they_are_equal_by_chance(values, counted, caplog):
    rows = [f"{row * 7 % values}.5,{row % 2}\n" for row in range(60)]
    put(Path("a.csv"), "id,x,y\n" + "".join(f"{index},{row}" for index, row in enumerate(rows)))
    put(Path("b.csv"), "id,x,y\n" + "".join(f"{index + 99},{row}" for index, row in enumerate(rows[:5])))
    put(Path("c.csv"), "x,y\n" + "".join(rows[:3]))
    loaded("{kind: tabular, label: y}", "{train: a.csv, eval: b.csv, test: c.csv}")
    assert ["5 of the 5 rows" in caplog.text, "3 of the 3 rows" in caplog.text] == [counted] * 2


def test_a_row_counter_is_no_feature_though_its_first_row_is_held_out():
    put(Path("t.csv"), "UDI,x,y\n" + "".join(f"{row},{row % 7},{row % 2}\n" for row in range(1, 101)))
    assert list(loaded("{kind: tabular, label: y}", "t.csv").task.features.number_keys) == ["x"]


@pytest.mark.parametrize("text", ['["a", "b"]\n["c", "d"]\n', json.dumps([{"text": "a"}], indent=1)])
def test_other_json_is_not_text_whatever_its_name(text):
    put(Path("t.txt"), text), put(Path("notes.txt"), "[1] A note.\n[2] Another.\n")
    with pytest.raises(ConfigError, match="JSON"):
        loaded("language", "t.txt")
    assert ord("[") in loaded("language", "notes.txt").task.characters


def test_other_data_is_evaluated_by_the_runs_own_edition():
    photos("root/a", "root/b"), noise("root/a/later.tga")
    for edition, count in ((1, 4), (2, 5)):
        experiment = loaded("images", f"root\ndefaults: {{edition: {edition}}}")
        assert len(chosen_evaluations(experiment, "again", "root", False)[0].input_fn().dataset) == count


def test_an_evaluation_named_test_still_has_a_best(cli):
    put(Path("t.csv"), "x,y\n" + "1,a\n2,b\n" * 10)
    data = "{train: t.csv, eval: {test: t.csv, val: t.csv}}"
    put(
        Path("job.yaml"),
        f"task: {{kind: tabular, label: y}}\ndata: {data}\ntrain: {{max_steps: 1}}\neval: {{exporters: []}}",
    )
    assert cli("train", "job.yaml")[0] == 0 and "best by test" in cli("status", "runs/job")[1]
