"""The report as people work it: with real keys and clicks, on a wide screen and on a phone's."""

import itertools
import os
import signal
import subprocess
import sys

import pytest
import torch

import milepost as mp
from milepost.report.page.serving import ReportServer
from milepost.run.records import Failure
from milepost.run.rules import Declaration, Goal, Retention
from milepost.spec.pictures import encode

from made_runs import MadeRun
from pages import fits, lines, serving, steps, texts
from support import eval_data, train

pytestmark = pytest.mark.slow
SCREENS = pytest.mark.parametrize("width", [1280, 390])


def press(page, target, key="Enter"):
    target.focus()
    page.keyboard.press(key)


def button(page, name, within="main"):
    return page.locator(within).get_by_role("button", name=name).first


def long_run(path, last=400):
    made = MadeRun(path)
    for step in range(10, last + 1, 10):
        made.score(step, {"accuracy": 0.9 if step == 10 else 0.5})
    return made


def many(folder, count):
    """The higher its number, the better a run is."""
    for number in range(count):
        settings = {"train": {"lr": 10 ** (-4 + 3 * number / count), "optimizer": ["sgd", "adam"][number % 2]}}
        made = MadeRun(folder / f"run-{number}", settings=settings)
        for step in range(10, 60, 10):
            value = (number + 1) / (count + 1) - 1 / step**2
            made.score(step, {"accuracy": value}, intervals={"accuracy": (value - 0.07, value + 0.07)})
        made.log({step: {"loss": 1 / (step + number)} for step in range(1, 51)})
    return [folder / f"run-{number}" for number in range(count)]


@SCREENS
def test_typing_a_step_goes_there_and_tab_goes_on(page, show, run, width):
    page.set_viewport_size({"width": width, "height": 800})
    long_run(run)
    show(run)
    page.get_by_label("Go to step").click()
    page.keyboard.type("120")
    assert 120 in steps(page) and texts(page, "tr.sought td:first-child") == ["120"]
    page.keyboard.press("Enter")
    page.keyboard.press("Tab")
    assert (
        page.get_by_label("Go to step").input_value() == "120" and page.locator(":focus").text_content() == "Previous"
    )


def test_the_best_export_has_its_path_and_earlier_ones_are_superseded(page, show, run):
    _, exports = train(run, steps=20, evals=mp.EvalSpec(eval_data(), exporters=[mp.BestExporter()]))
    show(run)
    press(page, button(page, "Exported"))
    assert exports["best"] in texts(page, "#facts")[0]
    assert texts(page, "#checkpoints td:nth-child(5)") == [f"bestsafetensors{exports['best']}", *["superseded"] * 3]


def test_a_live_table_keeps_its_rows_and_a_selection(page, run):
    made = long_run(run)
    with serving(ReportServer(run, port=0)) as server:
        page.goto(server.url)
        press(page, button(page, "Next"))
        before = steps(page)
        page.locator("#checkpoints tbody tr").nth(3).locator("td").first.dblclick()
        selected = page.evaluate("String(getSelection())")
        for step in (410, 420):
            made.score(step, {"accuracy": 0.6})
        button(page, "All42").wait_for()
        assert steps(page) == before and page.evaluate("String(getSelection())") == selected != ""
        press(page, button(page, "Previous"))
        page.keyboard.press("Enter")
        assert steps(page)[:3] == [10, 420, 410]
        page.close()


def test_hooks_and_exporters_are_settings_and_a_changed_rate_stands_at_its_step(page, show, run, other):
    def go(path, steps, lr, hooks, keep):
        evals = mp.EvalSpec(eval_data(), exporters=[mp.LatestExporter(exports_to_keep=keep)])
        train(path, steps=steps, evals=evals, hooks=hooks, optimizer=mp.OptimizerSpec("sgd", lr=lr))

    go(run, 10, 0.1, [], 1)
    go(other, 10, 0.1, [mp.DumpParameters()], 2)
    show(run, other)
    assert texts(page, "#settings td:first-child") == ["train.hooks", "eval.eval.exporters"]
    assert {"none", "DumpParameters()", "LatestExporter(name=latest, exports_to_keep=2)"} < {
        *texts(page, "#settings td")
    }
    go(run, 20, 0.01, [], 1)
    show(run)
    press(page, button(page, "Show all"))
    assert "Changed at step 10: train.optimizer.lr from 0.1 to 0.01" in texts(page, "#facts p")
    assert len(texts(page, "#facts p")) == 3  # The export, and the raised limit.


def test_runs_on_other_examples_or_capped_are_marked_and_not_ranked(page, show, tmp_path):
    specs = {"a": {}, "b": {}, "other": {"input_fn": eval_data(seed=9)}, "capped": {"steps": 1}}
    for name, own in specs.items():
        train(tmp_path / name, evals=mp.EvalSpec(**{"input_fn": eval_data(), **own}))
    show(*(tmp_path / name for name in specs))
    press(page, button(page, "Run", "#run-table"))
    assert texts(page, "#run-table td:nth-child(4)") == ["best", "tied", "other examplespartial", "other examples"]
    (cautions,) = texts(page, "#cautions")
    assert cautions.count("Scored on different examples") == 2 and "only a part of the data" in cautions


def test_a_server_waits_for_its_run_and_a_suspended_one_is_not_live(page, run):
    command = [sys.executable, "-m", "milepost", "report", run, "--serve", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            page.goto(next(word for word in server.stderr.readline().split() if word.startswith("http")))
            assert texts(page, "h1") == ["Waiting for a run"]
            long_run(run, 20)
            page.locator("tr.best").wait_for()
            os.kill(server.pid, signal.SIGSTOP)
            page.get_by_text("Not current").wait_for(timeout=20_000)
            press(page, button(page, "Step"))
            assert "Live" not in texts(page, "#freshness")[0] and steps(page) == [10, 20]
            os.kill(server.pid, signal.SIGCONT)
            page.get_by_text("Live").wait_for()
            page.close()
        finally:
            server.kill()


@SCREENS
@pytest.mark.parametrize("classes", [10, 60])
def test_every_class_has_a_label_of_its_own_that_overprints_no_other(page, show, run, width, classes):
    page.set_viewport_size({"width": width, "height": 800})
    labels = [f"{['Tomato', 'Potato'][at % 2]}___Spider_mites_Two-spotted_{at // 2}" for at in range(classes)]
    counts = [[1 + 9 * (row == column) for column in range(classes)] for row in range(classes)]
    MadeRun(run).score(1, {"accuracy": 0.5}, details={"confusion": {"labels": labels, "counts": counts}})
    show(run)
    press(page, button(page, "Dark"))
    for title, ticks, edges in [
        ("Confusion matrix", ".xtick", ("left", "right")),
        ("Confusion matrix", ".ytick", ("top", "bottom")),
        ("Recall by class", ".ytick", ("top", "bottom")),
    ]:
        found = page.get_by_label(title).locator(f"{ticks} text")
        boxes = sorted(
            [box[edge] for edge in edges]
            for box in found.evaluate_all("all => all.map(it => it.getBoundingClientRect().toJSON())")
        )
        assert len(set(found.all_text_contents())) == classes
        assert all(one[1] <= two[0] + 1 for one, two in itertools.pairwise(boxes))
    assert fits(page)


@pytest.mark.parametrize("trouble", ["second", "all", "mismatch"])
def test_trouble_is_plain_at_a_glance(page, show, run, trouble):
    made = MadeRun(run)
    both = {name: Declaration(best=Goal("accuracy")) for name in ("val", "hard")}
    made.write_header(declared=both if trouble == "second" else {"val": both["val"]}, retention=Retention())
    made.records.make_current("hard" if trouble == "second" else "val", "digest")
    for step in (1, 2, 3):
        made.save(step)
        made.name = "val"
        if trouble != "all":
            made.score(step, {"accuracy": step / 4}, mismatch="outputs differ" if trouble == "mismatch" else None)
        if trouble != "mismatch":
            made.name = "hard" if trouble == "second" else "val"
            made.record(Failure, step, attempt=1, cause="error", message="it broke", then="give up")
    (run / "ended.json").write_text('{"format": 1, "step": 3, "reason": "max_steps"}')
    show(run)
    assert (
        texts(page, "h1 .badge.bad") == ["finished, with problems"]
        and "3 of 3 checkpoints" in texts(page, "#problems")[0]
    )
    press(page, button(page, "Problems"))
    assert steps(page) == [3, 2, 1]
    if trouble == "mismatch":
        assert page.get_by_label("accuracy by step").evaluate("chart => chart.data.at(-1).marker.symbol") == "x"


@SCREENS
def test_an_empty_folder_a_metric_without_values_a_picture_and_a_long_name(page, cli, tmp_path, width):
    page.set_viewport_size({"width": width, "height": 800})
    (tmp_path / "empty").mkdir()
    for name in (names := ["a", "long-" + "x" * 200]):
        made = MadeRun(tmp_path / name, settings={"train": {f"setting_{at}": name[0] * 60 for at in range(3)}})
        made.score(1, {"accuracy": 0.5, "nothing": float("nan")})
        events = made.log({1: {}}, "eval_val")
        events.image(1, "boxes", encode(torch.rand(3, 300, 900)))
        events.flush()
    code, _, error = cli("report", *names, "empty", "--output", "page.html")
    page.goto(f"file://{tmp_path}/page.html")
    assert code == 0 and "empty is not a Milepost run" in error and "empty is not" in texts(page, "#notices")[0]
    assert texts(page, "#evaluation h3") == ["accuracy"] and fits(page)
    assert page.locator("#run-table td").first.bounding_box()["width"] < width / 2
    small = page.locator("figure img").bounding_box()["width"]
    press(page, page.get_by_title("Enlarge"))
    assert page.locator("dialog img").bounding_box()["width"] > max(small, 899)
    page.keyboard.press("Escape")
    page.locator("dialog").wait_for(state="detached")
    page.locator("#setting-table").evaluate("box => box.scrollLeft = 9999")
    assert page.locator("#setting-table td").first.bounding_box()["x"] >= 0


def test_twelve_runs_are_ranked_told_apart_hidden_and_opened(page, show, tmp_path):
    show(*many(tmp_path, 12))

    def styles():
        traces = page.get_by_label("accuracy by step").evaluate("chart => chart.data")
        return {trace["name"].partition(" ")[0]: trace["line"] for trace in traces if "name" in trace}

    def order():
        return [int(name[4:]) for name in texts(page, "#run-table .who button")]

    assert order() == list(range(11, -1, -1)) and texts(page, "#run-table td:nth-child(4)")[:3] == ["best", "tied", ""]
    assert page.locator("#run option:checked").text_content() == "run-11"
    assert len({line["color"] for line in styles().values()}) == 12
    assert max(styles(), key=lambda name: styles()[name]["width"]) == "run-11"
    press(page, page.get_by_label("Show run-10"), "Space")
    press(page, button(page, "run-3", "#run-table"))
    assert "run-10" not in styles() and max(styles(), key=lambda name: styles()[name]["width"]) == "run-3"
    assert page.locator("#run option:checked").text_content() == "run-3"
    press(page, button(page, "train.lr", "#run-table"))
    assert order() == list(range(12))
    against = page.get_by_label("accuracy against train.lr").evaluate(
        "chart => [chart.data[0], chart.layout.xaxis.type]"
    )
    assert (
        against[1] == "log"
        and against[0]["x"] == sorted(against[0]["x"])
        and against[0]["y"] == sorted(against[0]["y"])
    )
    assert texts(page, "#against h3") == ["train.lr", "train.optimizer"]


def test_two_hundred_runs_make_a_small_page_in_which_any_can_be_opened(page, show, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    show(*many(tmp_path, 200))
    assert (tmp_path / "report.html").stat().st_size < 7e6 and page.locator("main *").count() < 6000
    assert len(lines(page, "accuracy")) == 12
    press(page, button(page, "run-0", "#run-table"))
    assert "run-0 · val" in lines(page, "accuracy") and texts(page, "#setting-table th")[-1] == "run-0"
