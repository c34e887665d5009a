import http.server
import math
import os

import pytest
import torch

import milepost as mp
from milepost.report.page.serving import ReportServer
from milepost.run.logs.attempts import AttemptLog
from milepost.run.records import Failure
from milepost.spec.pictures import encode

from made_runs import MadeRun
from pages import fits, lines, serving, steps, texts
from support import Crash, Script, at_step, crash, eval_data, task_with, train

MARKUP = [
    "</script><script>window.ran=1</script>",
    "<img src=x onerror=window.ran=1>",
    '<a href="x">a</a>',
    "<b>b</b><br>c",
    "&lt;&#65;%{y}",
    "$x^2$ <!--",
    "__proto__",
    "2024-01-01",
]


def test_a_real_run_is_drawn_in_light_and_dark_and_narrow_and_nothing_leaves_the_page(page, show, run):
    settings = {"steps": 20, "evals": mp.EvalSpec(eval_data(), exporters=[mp.BestExporter(metric="accuracy")])}
    with pytest.raises(Crash):
        train(run, hooks=[at_step(7, crash)], **settings)
    train(run, **settings)
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    show(run)
    status = mp.status(run)
    accuracies = {result["step"]: result["metrics"]["accuracy"] for result in status["evaluations"]}
    assert lines(page, "accuracy") == {"eval": pytest.approx(accuracies, rel=1e-5)}
    assert list(lines(page, "loss")) == ["train", "eval"]
    assert page.get_by_label("accuracy by step").locator("path.point").count() == len(accuracies) + 1  # And the star.
    assert steps(page) == [20, 15, 10, 5] and texts(page, "#checkpoints td:nth-child(4)") == ["proved"] * 4
    assert texts(page, "tr.best td:first-child") == [str(status["best"]["eval"]["step"])]
    assert texts(page, "#attempts .badge") == ["failed", "finished"] and "max_steps is 20" in texts(page, ".tiles")[0]
    assert texts(page, "#time .legend b") == ["Step", "Data", "Save", "Evaluation", "Other"]
    assert [url.partition(":")[0] for url in requests] == ["file"]

    def colors():
        return page.evaluate(
            "[getComputedStyle(document.body).color, document.querySelector('.ytick text').style.fill]"
        )

    light = colors()
    page.set_viewport_size({"width": 360, "height": 700})
    page.get_by_role("button", name="Dark").click()
    assert not {*light} & {*colors()} and fits(page) and page.errors == []

    class Listener(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            heard.append(self.path)
            self.send_error(404)

    heard = []
    with serving(http.server.HTTPServer(("127.0.0.1", 0), Listener)) as server:
        page.evaluate(
            """url => {
                const load = (tag) => new Promise((onerror) =>
                    document.body.append(Object.assign(document.createElement(tag), {src: url, onerror})));
                return Promise.allSettled([fetch(url), load("img"), load("script")]);
            }""",
            f"http://127.0.0.1:{server.server_port}/",
        )
    assert heard == [] and page.errors and all("Content Security Policy" in error for error in page.errors)
    page.errors.clear()


def test_whatever_users_name_stays_text(page, show, tmp_path):
    everything, name = " ".join(MARKUP), "<i>v&amp;%{x}"
    path = tmp_path / "<title><u>run"
    made = MadeRun(path, name, MARKUP[0], task=everything, settings={"train": {everything: everything}})
    counts = [[9 if truth == guess else truth for guess in range(len(MARKUP))] for truth in range(len(MARKUP))]
    details = {"confusion": {"labels": MARKUP, "counts": counts}, "classes": dict.fromkeys(MARKUP, 0.5)}
    made.score(1, {MARKUP[0]: 0.5, "__proto__": 0.25}, details=details)
    events = made.log({1: {}}, f"eval_{name}")
    events.image(1, everything, encode(torch.rand(3, 8, 8)))
    events.flush()
    made.save(2)
    made.record(Failure, 2, attempt=1, cause="error", message=everything, then="give up")
    made.save(1, f"export/{MARKUP[1]}")
    made.fail(2, everything)
    AttemptLog(made.store, 0).update(outcome="failed", detail=everything)
    show(path)
    page.get_by_role("button", name="Show all").click()

    assert page.title() == "<title><u>run · Milepost"
    assert texts(page, "#evaluation h3") == [MARKUP[0], "__proto__"] and texts(page, ".legend") == [name, name]
    for place in ("pre", "figcaption", "#attempts", "#settings", ".masthead", ".tiles"):
        assert everything in texts(page, place)[0]
    assert page.locator("figure img").evaluate("image => image.naturalWidth") == 8
    short = sorted(label if len(label) <= 20 else f"{label[:19]}…" for label in MARKUP)
    for title, ticks in (("Confusion matrix", ".xtick"), ("Confusion matrix", ".ytick"), ("AP by class", ".ytick")):
        assert sorted(page.get_by_label(title).locator(f"{ticks} text").all_text_contents()) == short

    recalls = page.get_by_label("Recall by class").locator(".bartext").all_text_contents()
    assert [*map(float, recalls)] == pytest.approx([9 / (9 + 7 * truth) for truth in range(7, -1, -1)], abs=0.001)

    def hover(label, point):
        chart = page.get_by_label(label)
        chart.evaluate("(chart, point) => Plotly.Fx.hover(chart, point)", point)
        chart.locator(".hoverlayer text").first.wait_for()
        return chart.locator(".hoverlayer").text_content()

    assert f"{MARKUP[3]} taken for {MARKUP[2]}3 examples" in hover("Confusion matrix", {"xval": 2, "yval": 3})
    assert f"{name}: 0.2500" in hover("__proto__ by step", {"xval": 1})
    assert page.locator("main :is(a, script, i, u, br, img:not(figure img))").count() == 0
    assert page.evaluate("window.ran") is None


@pytest.mark.slow
def test_several_runs_share_charts_whether_empty_failed_or_without_training(page, show, tmp_path):
    empty, failed, scored = (
        MadeRun(tmp_path / name, settings={"run": {"seed": len(name), "threads": 1}})
        for name in ("empty", "failed", "scored")
    )
    failed.fail(0, "no data")
    failed.log({1: {"loss": math.nan}})
    for step, accuracy in enumerate([0.5, 0.9, math.nan, 0.7], 1):
        scored.score(step, {"accuracy": accuracy}, checks=(), details={"confusions": [["cat", "dog", step]]})
    show(str(empty), str(failed), str(scored))
    assert texts(page, "#run-table .badge") == ["best", "interrupted", "interrupted", "failed"]
    assert lines(page, "accuracy") == {"scored · val": {1: 0.5, 2: 0.9, 3: None, 4: 0.7}}
    assert texts(page, "#settings td") == ["run.seed", "6", "5", "6"]
    page.get_by_label("Run", exact=True).select_option(label="empty")
    assert steps(page) == []
    page.locator("#run-table").get_by_role("button", name="scored").click()
    assert texts(page, "#details .ytick text") == ["cat → dog"] and texts(page, "#details .bartext") == ["2"]
    page.locator("#checkpoints").get_by_role("button", name="accuracy").click()
    assert steps(page) == [2, 4, 1, 3]


@pytest.mark.slow
def test_a_served_page_follows_the_run_and_keeps_the_zoom(page, run):
    made = MadeRun(run)
    made.score(10, {"accuracy": 0.5})
    made.score(20, {"accuracy": 0.6})
    with serving(ReportServer(run, port=0)) as server:
        page.goto(server.url)
        chart = page.get_by_label("accuracy by step")
        area = chart.locator(".nsewdrag").bounding_box()
        page.mouse.move(area["x"] + 200, area["y"] + 80)
        page.mouse.down()
        page.mouse.move(area["x"] + 600, area["y"] + 80, steps=2)
        page.mouse.up()
        zoom = chart.evaluate("chart => chart.layout.xaxis.range")
        assert 10 < zoom[0] < zoom[1] < 20
        made.score(30, {"accuracy": 0.7})
        page.locator("tr.best", has_text="30").wait_for()
        assert lines(page, "accuracy") == {"val": {10: 0.5, 20: 0.6, 30: 0.7}}
        assert chart.evaluate("chart => chart.layout.xaxis.range") == zoom and page.errors == []
    page.get_by_text("the server does not answer").wait_for()
    page.close()
    page.errors.clear()  # The browser logs each refused connection.


@pytest.mark.slow
def test_ten_thousand_checkpoints_make_a_small_page_in_which_any_can_be_found(page, show, run, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    made = MadeRun(run)
    for step in range(10, 100_001, 10):
        made.save(step)
        accuracy = 0.99 if step == 31_370 else 0.8 + math.sin(step) / 10
        made.score(step, {"accuracy": accuracy}, intervals={"accuracy": (accuracy - 0.01, accuracy + 0.01)})
    made.log({step: {"loss": 1 / step} for step in range(1, 100_001)})
    show(run)
    assert (tmp_path / "report.html").stat().st_size < 8e6 and page.locator("main *").count() < 2000
    assert steps(page)[:3] == [31_370, 100_000, 99_990] and len(lines(page, "training loss")["train"]) == 1000
    page.get_by_label("Go to step").fill("777")
    page.keyboard.press("Enter")
    assert 780 in steps(page)


def test_sample_answers_are_shown_as_text(page, show, run):
    sample = {"prompt": "<b>why</b> " + "so" * 200, "answer": "<script>alert(1)</script>", "reference": "because"}

    class Answered(Script):
        def result_details(self):
            return {"answers": [sample]}

    train(
        run,
        task_with(build_metrics=lambda _: {"score": Answered(float)}, predict=lambda *_: [1]),
        5,
        mp.EvalSpec(eval_data()),
    )
    show(run)
    assert texts(page, "#answers td") == list(sample.values()) and fits(page)
