"""What the recipes score, and how soon: whole commands, and tables beside CatBoost.

All but Fashion-MNIST need MILEPOST_DATA. --only takes any of tables, adult, fashion and bccd, with commas.
"""

import csv
import json
import os
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path

from timing import HERE, arguments, duration, fresh, scratch, show, table

LONGER = {
    "fashion_mnist": "task.width=20 task.depth=2 task.augment=[flip,shift] train.max_epochs=12",
    "bccd": "train.max_steps=1200",
}
TABLES = {
    "california": ("median_house_value", "rmse"),
    "wine_white": ("column11", "rmse"),
    "titanic_train": ("Survived", "auc"),
    "telco": ("Churn", "auc"),
}


def spent(function, *given):
    """Its outcome, the seconds by the clock, and those of all CPUs together."""

    def now():
        own = (resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        return time.perf_counter(), sum(usage.ru_utime + usage.ru_stime for usage in own)

    began, outcome = now(), function(*given)
    return outcome, *(after - before for before, after in zip(began, now(), strict=True))


def train(config, overrides, folder):
    """The metrics of the last result."""
    command = [sys.executable, "-m", "milepost", "train", config, "--model-dir", fresh(folder), "--json"]
    command += [word for override in overrides for word in ("-o", override)]
    found = json.loads(subprocess.check_output(command))["metrics"]
    return found.get("test") or next(iter(found.values()))


def example(name, metrics, small, folder):
    ways, rows = {"As it is": []} | ({f"With `-o {LONGER[name]}`": LONGER[name].split()} if name in LONGER else {}), []
    for way, overrides in ways.items():
        scores, secs, _ = spent(train, HERE.parent / "examples" / f"{name}.yaml", [*overrides, *small], folder)
        rows.append([way, *(f"{scores[key]:.4f}" for key in metrics), duration(secs)])
    table(f"examples/{name}.yaml, at its last checkpoint.", ["Way", *metrics, "Time"], rows)


def split(name, folder):
    """Every fifth row, from the first, is for the test."""
    with open(Path(os.environ["MILEPOST_DATA"], "tables", f"{name}.csv"), newline="") as file:
        rows = list(csv.reader(file))
    header = rows.pop(0) if TABLES[name][0] in rows[0] else [f"column{at}" for at in range(len(rows[0]))]
    for part, own in (("train", [row for at, row in enumerate(rows) if at % 5]), ("test", rows[::5])):
        with open(f"{folder}/{name}-{part}.csv", "w", newline="") as file:
            csv.writer(file).writerows([header, *own])
    return f"{folder}/{name}-train.csv", f"{folder}/{name}-test.csv"


def with_catboost(paths, label, metric):
    """On its defaults and all the training rows, with text as categories."""
    import catboost
    import pandas as pd
    from catboost.utils import eval_metric

    frames = [pd.read_csv(path, na_values=[" "]) for path in paths]
    labels = [frame.pop(label) for frame in frames]
    texts = list(frames[0].select_dtypes(exclude="number"))
    frames = [frame.fillna(dict.fromkeys(texts, "")) for frame in frames]
    kind = catboost.CatBoostRegressor if metric == "rmse" else catboost.CatBoostClassifier
    model = kind(verbose=False, allow_writing_files=False).fit(frames[0], labels[0], cat_features=texts)
    truth = labels[1] if metric == "rmse" else (labels[1] == model.classes_[1]).astype(int)
    outputs = model.predict(frames[1], prediction_type="RawFormulaVal")
    return {metric: eval_metric(truth.to_numpy(), outputs, metric.upper())[0]}


def with_milepost(paths, label, metric, overrides, folder):
    task = {"kind": "tabular", "label": label} | ({"objective": "regression"} if metric == "rmse" else {})
    config = Path(f"{fresh(folder)}.yaml")
    config.write_text(json.dumps({"task": task, "data": dict(zip(("train", "test"), paths, strict=True))}))
    return train(config, overrides, folder)


def error(scores, metric):
    return scores[metric] if metric == "rmse" else 1 - scores[metric]


def tables(small, folder):
    rows, ratios = [], []
    for name, (label, metric) in TABLES.items():
        work = split(name, folder), label, metric
        both = spent(with_milepost, *work, small, folder), spent(with_catboost, *work)
        ratios.append(error(both[0][0], metric) / error(both[1][0], metric))
        scores, secs = [f"{own[0][metric]:.5g}" for own in both], [duration(own[2]) for own in both]
        rows.append([f"{name}, {metric}", *scores, f"{ratios[-1]:.3f}", *secs])
    title = f"Tables on defaults. The geometric mean of the ratios is {statistics.geometric_mean(ratios):.3f}."
    table(title, ["Table", "Milepost", "CatBoost", "Ratio of errors", "CPU time", "CatBoost's"], rows)


if __name__ == "__main__":
    given = arguments(__doc__, only=(everything := "tables,adult,fashion,bccd"))
    if not (chosen := set(given.only.split(","))) <= set(everything.split(",")):
        sys.exit(f"--only takes any of {everything}")
    if "MILEPOST_DATA" not in os.environ and chosen - {"fashion"}:
        show("Only Fashion-MNIST can run, since MILEPOST_DATA is not set.")
        chosen &= {"fashion"}
    small = ["train.max_steps=5", "eval.steps=1"] * given.quick
    with scratch(peers=True) as folder:
        if "tables" in chosen:
            tables(small[:1], folder)
        for key, name, metrics in (
            ("adult", "adult", ["auc"]),
            ("fashion", "fashion_mnist", ["accuracy"]),
            ("bccd", "bccd", ["AP", "AP50"]),
        ):
            if key in chosen:
                example(name, metrics, small, folder)
