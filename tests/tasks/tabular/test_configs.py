import csv
import io
import json
import os
import random
from pathlib import Path

import numpy as np
import polars as pl
import psutil
import pytest
import torch

import milepost as mp
from milepost.config.load import load_experiment
from milepost.tasks.tabular.task import Tabular

from support import Call, final, results

EXAMPLES = Path(__file__).parents[3] / "examples"
needs_data = pytest.mark.skipif(not os.environ.get("MILEPOST_DATA"), reason="MILEPOST_DATA is not set")
CONFIG = "task: {kind: tabular, label: Kind}\ndata: {train: train.csv, eval: test.csv}\nrun: {model_dir: run}\n"
HEADER = ["id", "Size", "zip", "note", "same", "Kind"]


def table(count, seed=0):
    generator = random.Random(seed)
    for index in range(count):
        size, code = round(generator.uniform(0, 3000), 1), generator.choice(["01234", "00501", "1234"])
        kind = "=big" if size > 2000 else "None" if code == "1234" else "small"
        yield [index, "" if index % 17 == 0 else size, code, f"remark {seed} {index}", "x", kind]


def write(path, rows, header=HEADER, **form):
    with open(path, "w", newline="", encoding=form.pop("encoding", "utf-8")) as file:
        csv.writer(file, **form).writerows([*filter(None, [header]), *rows])


@pytest.fixture
def files(tmp_path):
    write(tmp_path / "train.csv", table(600))
    write(tmp_path / "test.csv", table(100, 1))
    (tmp_path / "c.yaml").write_text(CONFIG)
    return tmp_path


def test_columns_are_inferred_and_raw_rows_get_the_original_names(cli, files, run):
    code, _, said = cli("train", "c.yaml", "-o", "train.max_steps=100")
    assert code == 0 and results(run)[-1]["metrics"]["accuracy"] > 0.9
    for line in (
        "id: left out, since it counts",
        "zip: 3 categories",
        "note: left out",
        "same: left out",
        "36 missing",
    ):
        assert line in said
    (files / "train.csv").unlink()
    write("new.csv", [["00501", 2900], ["1234", 10], ["99999", 2950]], [" ZIP", "size"])
    write("bare.csv", [[1, 2900, "00501", "a", "x"], [2, 10, "1234", "b", "x"], [3, 2950, "99999", "c", "x"]], None)
    best = max(run.glob("export/best/*"), key=lambda folder: int(folder.name))
    for source, name in ((run, "new.csv"), (best, "bare.csv")):
        code, printed, _ = cli("predict", source, name)
        assert code == 0 and [row["classes"] for row in csv.DictReader(io.StringIO(printed))] == [
            "'=big",
            "None",
            "'=big",
        ]
    assert cli("evaluate", run, "--data", "test.csv", "--name", "again")[0] == cli("verify", run)[0] == 0


def test_a_spreadsheets_file_trains_the_same_model_as_the_clean_one(cli, files, run, other):
    assert cli("train", "c.yaml", "-o", "train.max_steps=20")[0] == 0
    rows = [[str(cell).replace(".", ",") for cell in reversed(row)] for row in table(600)]
    write("train.csv", [["Our sales"], [], HEADER[::-1], *rows, []], None, delimiter=";", encoding="utf-16")
    assert cli("train", "c.yaml", "-o", "train.max_steps=20", "--model-dir", other)[0] == 0
    assert final(run) == final(other)


def test_the_run_keeps_odd_categories_and_how_its_file_was_read(cli, files, run):
    odd = {"01234": "${user.name}", "00501": "${HOME}", "1234": "no"}
    write("train.csv", [[row[0], row[1] or -999, odd[row[2]], *row[3:]] for row in table(600)])
    assert cli("train", "c.yaml", "-o", "data.train.missing=[-999]", "-o", "train.max_steps=5")[0] == 0
    write("new.csv", [[-999, "no"], ["", "no"]], ["Size", "zip"])
    first, second = json.loads(cli("predict", run, "new.csv", "--json")[1])["predictions"]
    assert first["logits"] == pytest.approx(second["logits"], abs=1e-6) and cli("verify", run)[0] == 0
    assert "fitted already" in cli("train", run / "resolved.yaml", "-o", "task.model=linear")[2]


@pytest.mark.parametrize("model", ["linear", "wide_and_deep"])
def test_overrides_change_what_is_inferred(cli, files, run, model):
    types = "{note: hashed, id: number, kind: category, zip: ignore}"
    task = f"task={{label: size, model: {model}, sparse: true, types: {types}}}"
    code, _, said = cli("train", "c.yaml", "-o", task)
    assert (
        code == 0
        and "36 rows of train.csv have no label" in said
        and "note: hashed" in said
        and "zip: left out" in said
    )
    assert results(run)[0]["examples"] == 94 and max(result["metrics"]["r2"] for result in results(run)) > 0.3


def test_an_unseen_label_lists_both_sets_and_the_suggested_option_maps_it(cli, files, run):
    write("test.csv", [[*row[:-1], f"{row[-1]}."] for row in table(100, 1)])
    code, _, said = cli("train", "c.yaml")
    assert code == 2 and "'=big.', 'None.', 'small.', and the model's classes are '=big', 'None', 'small'" in said
    assert "test.csv, line 2" in said and not run.exists()
    option = said.rpartition("the option ")[2].strip()
    assert cli("train", "c.yaml", "-o", f"data.eval={{path: test.csv, {option}}}", "-o", "train.max_steps=5")[0] == 0


@pytest.mark.parametrize(("model", "centre"), [("dnn", torch.mean), ("tabm", torch.median)])
def test_a_seeded_fraction_splits_one_file_and_nothing_is_fitted_on_the_held_out_part(cli, files, run, model, centre):
    (files / "c.yaml").write_text(CONFIG.replace("eval: test.csv", "eval_fraction: 0.25"))
    assert cli("train", "c.yaml", "-o", "train.max_steps=5", "-o", f"task.model={model}")[0] == 0
    settings = json.loads((run / "checkpoints/5/task.json").read_text())["description"]["settings"]
    assert settings["rows"] + results(run)[0]["examples"] == 600 and 120 < results(run)[0]["examples"] < 180
    task = Tabular.from_mapping(settings)
    parts = [task.read_data("train.csv", "eval", split=split) for split in ([0, 0.75], [0.75, 1])]
    numbers = [part.take_batch(np.arange(len(part)))[0]["numbers"] for part in parts]
    means = [centre(sizes[missing == 0]).abs() for sizes, missing in (own.T for own in numbers)]
    assert means[0] < 1e-6 < 1e-3 < means[1]


def test_changed_training_data_never_meets_the_old_weights_with_a_new_vocabulary(cli, files, run):
    assert cli("train", "c.yaml", "-o", "train.max_steps=5")[0] == 0
    write("train.csv", [[*row[:2], row[2].replace("00501", "99999"), *row[3:]] for row in table(600)])
    code, _, said = cli("train", "c.yaml", "-o", "train.max_steps=9")
    assert code == 2 and "other feature columns, vocabularies or scaling" in said
    assert cli("train", run / "resolved.yaml", "-o", "train.max_steps=9")[0] == 0


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("task.label=knid", "Did you mean Kind"),
        ("task.label=null", "task.label is required"),
        ("task.label=same", "has 1 values"),
        ("task.types={zip: txt}", "cannot make zip 'txt'"),
        ("task.objective=regression", "is not a number"),
        ("data.eval_fraction=0.1", "no data.eval"),
    ],
)
def test_a_wrong_config_says_what_to_change(cli, files, override, message):
    code, _, said = cli("train", "c.yaml", "-o", override)
    assert code == 2 and message in said


def test_a_table_is_not_held_in_memory_and_resumes_exactly(run, other, tmp_path, jobs):
    values = np.random.default_rng(0).integers(0, 9, (100_000, 50), dtype=np.int8)
    for index in range(12):
        pl.DataFrame(np.roll(values, index)).write_parquet(tmp_path / f"part-{index:02}.parquet")

    def program():
        columns, held = [mp.feature_column.numeric_column(f"column_{index}") for index in range(1, 50)], []
        hook = Call(end=lambda _: held.append(sum(item.anonymous for item in psutil.Process().memory_maps())))
        for path, glob, steps in ((tmp_path / "small", "00", 1), (other, "*", 20), (run, "*", 7), (run, "*", 20)):
            own = mp.LinearRegressor(columns, path, label="column_0")
            own.train(lambda glob=glob: f"{tmp_path}/part-{glob}.parquet", steps, [hook])
        return held

    ((small, large, *_),) = jobs.run(1, program)
    assert final(run) == final(other) and large - small < 12 * values.size * 4 / 3


@needs_data
@pytest.mark.slow
@pytest.mark.parametrize("example", ["adult.yaml", "adult.py"])
def test_the_adult_examples_reach_their_scores(cli, run, example):
    code, printed, _ = cli("train", EXAMPLES / example, "--model-dir", run, "--json")
    metrics = json.loads(printed)["metrics"]["test"]
    assert code == 0 and metrics["accuracy"] >= 0.855 and metrics["auc"] >= 0.91
    assert results(run, "test")[-1]["examples"] == 16_281


@needs_data
def test_penguins_train_from_the_kind_the_label_and_the_path(cli, run):
    code, printed, _ = cli("train", EXAMPLES / "penguins.yaml", "--model-dir", run, "--json")
    assert code == 0 and json.loads(printed)["metrics"]["eval"]["accuracy"] > 0.95


@pytest.mark.parametrize(("setting", "model"), [("dropout: 0.2", "tabm"), ("hidden_units: [8]", "dnn")])
def test_a_new_run_gets_tabm_unless_a_key_belongs_to_another_model(files, setting, model):
    (files / "c.yaml").write_text(CONFIG.replace("label: Kind", f"label: Kind, {setting}"))
    assert load_experiment(files / "c.yaml").task.model == model
    assert Tabular(**Tabular.infer({"label": "Kind"}, str(files / "train.csv"))).model == "dnn"


def test_free_text_is_learnt_and_the_hold_out_ends_the_run(cli, run, other, tmp_path):
    generator, words = random.Random(0), [f"w{at}" for at in range(40)]
    moods = [generator.choice(["good", "not good"]) for _ in range(300)]
    rows = [
        [" ".join([*generator.sample(words, 4), mood]), mood if at % 8 else "good"] for at, mood in enumerate(moods)
    ]
    write(tmp_path / "t.csv", rows, ["review", "mood"])
    (tmp_path / "c.yaml").write_text("task: {kind: tabular, label: mood}\ndata: t.csv")
    code, _, said = cli("train", "c.yaml", "--model-dir", run)
    assert code == 0 and "review: free text" in said and "loss did not improve" in said
    write("new.csv", [["NOT good, never seen"], ["Good!"]], ["review"])
    found = json.loads(cli("predict", run, "new.csv", "--json")[1])["predictions"]
    assert [row["classes"] for row in found] == ["not good", "good"]
    assert cli("train", "c.yaml", "--model-dir", other, "-o", "train.max_epochs=10")[0] == 0
    assert results(other)[-1]["metrics"]["accuracy"] > 0.85


def test_a_large_table_holds_out_less(cli, run, tmp_path):
    write(tmp_path / "t.csv", table(3000))
    (tmp_path / "c.yaml").write_text("task: {kind: tabular, label: Kind}\ndata: t.csv\ntrain: {max_steps: 1}")
    assert cli("train", "c.yaml", "--model-dir", run)[0] == 0 and 250 < results(run)[0]["examples"] < 350


@pytest.mark.parametrize("teacher", ["dnn", pytest.param("tabm", marks=pytest.mark.slow)])
def test_a_student_takes_its_teachers_model_and_so_its_features(cli, files, run, other, teacher):
    short = ("train", "c.yaml", "-o", "train.max_steps=3")
    assert cli(*short, "-o", f"task.model={teacher}", "--model-dir", other)[0] == 0
    code, _, said = cli(*short, "-o", f"slim={{distill: '{other}'}}")
    assert code == 0 and "loss/teacher" in said, said
    assert f"model: {teacher}" in (run / "resolved.yaml").read_text()


@pytest.mark.parametrize(
    ("override", "optimizer", "schedule"),
    [
        ("optimizer.lr=1e-3", "adamw", ("constant", 5)),
        ("optimizer={name: muon_adamw, lr: 1e-3}", "muon_adamw", ("constant", 5)),
        ("schedule.final_factor=0.1", "muon_adamw", ("cosine", 5)),
        ("schedule.warmup_fraction=0.5", "muon_adamw", ("constant", 0)),
    ],
)
def test_a_tuned_value_keeps_its_meaning_under_the_new_recipe(files, override, optimizer, schedule):
    spec = load_experiment(files / "c.yaml", [f"train.{override}"]).train_spec
    assert (spec.optimizer.name, (spec.schedule.name, spec.schedule.warmup_steps or 0)) == (optimizer, schedule)


def test_tabm_resumes_at_another_rate_and_starts_a_run_on_more_rows(cli, files, run, other):
    assert cli("train", "c.yaml", "-o", "train.max_steps=2")[0] == 0
    assert load_experiment(files / "c.yaml", ["train.optimizer.lr=1e-3"]).train_spec.optimizer.name == "muon_adamw"
    write("train.csv", table(1200))
    start = f"train.pretrain_weights={run}/export/best/2/model.safetensors"
    code, _, said = cli("train", "c.yaml", "--model-dir", other, "-o", "train.max_steps=2", start)
    assert code == 0 and "model: tabm" in (other / "resolved.yaml").read_text(), said


@pytest.mark.slow
def test_tabm_is_pruned_and_stored_in_int8(cli, files, run, other):
    assert cli("train", "c.yaml", "-o", "train.max_steps=100")[0] == 0
    slim = f"slim={{original: '{run}', prune: 0.4, quantize: ptq}}"
    code, _, said = cli("train", "c.yaml", "--model-dir", other, "-o", "train.max_steps=50", slim)
    assert code == 0, said
    before, *_, after = json.loads(next(other.glob("export/slim/*/metadata.json")).read_text())["table"]
    assert after["parameters"] < 0.7 * before["parameters"] and after["bytes"] < 0.5 * before["bytes"]
    assert after["metrics"]["accuracy"] > 0.9
