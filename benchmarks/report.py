"""The report of one run with 10,000 checkpoints, and of 200 runs with 20: writing, refreshing and opening it.

The runs are made up, with a confusion matrix of 10 classes in every result. The times are CPU times.
"""

import os
import random
import shutil
import time
from unittest import mock

from playwright.sync_api import sync_playwright

import milepost as mp
from milepost.report.page.reading import Reader
from milepost.run import checkpoints
from milepost.run.directory import Run
from milepost.run.logs.events import EventLog
from milepost.run.rules import Declaration, Goal, Retention

from timing import scratch

EVERY = 10
TAGS = ("loss", "learning_rate", "time/step_secs", "time/data_secs", "time/examples_per_sec")


def make(path, steps, seed=0):
    run, noise = Run(path), random.Random(seed)
    settings = {"train": {"lr": noise.random()}}
    run.write_header(declared={"val": Declaration(best=Goal("accuracy"))}, retention=Retention(), settings=settings)
    run.records.make_current("val", "digest")
    events = EventLog(run.store, "train")
    details = {"confusion": {"labels": list("0123456789"), "counts": [list(range(10))] * 10}}
    for step in range(1, steps + 1):
        loss = step**-0.2 * noise.lognormvariate(0, 0.05)
        events.scalars(step, dict.fromkeys(TAGS, loss))
        if step % EVERY == 0:
            checkpoints.commit(run.store, f"checkpoints/{step}", {}, step=step, fingerprints={"raw": "weights"})
            metrics = {"loss": loss * 1.2, "accuracy": 1 - loss}
            intervals = {name: (value - 0.01, value + 0.01) for name, value in metrics.items()}
            facts = {"name": "val", "checkpoint": "weights", "fingerprint": "weights", "digest": "digest"}
            run.records.add(
                mp.Result(step=step, metrics=metrics, intervals=intervals, details=details, examples=450, **facts)
            )
    events.flush()
    return path


def spent(what, work, clock=time.process_time):
    began = clock()
    work()
    print(f"{what:<24}{clock() - began:6.2f} s")


def measure(run, output):
    spent("write the page", lambda: mp.write_report(run, output))
    print(f"{'its size':<24}{os.path.getsize(output) / 1e6:6.1f} MB")
    reader = Reader(run)
    reader.read()
    spent("refresh, when served", reader.read)
    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"]).new_page()
        tools = page.context.new_cdp_session(page)
        tools.send("Performance.enable", {"timeDomain": "threadTicks"})

        def page_time():
            metrics = tools.send("Performance.getMetrics")["metrics"]
            return next(item["value"] for item in metrics if item["name"] == "TaskDuration")

        spent("open it in Chromium", lambda: page.goto(f"file://{output}"), page_time)
        spent("sort the table", lambda: page.locator("#sort-0").dispatch_event("click"), page_time)


if __name__ == "__main__":
    with scratch() as folder:
        for count, steps in ((1, 100_000), (200, 200)):
            print(f"\n{count} x {steps:,} steps")
            with mock.patch.object(os, "fsync"):
                runs = [make(f"{folder}/{count}-{seed}", steps, seed) for seed in range(count)]
            measure(runs, f"{folder}/report.html")
