"""Dates, ids and missing labels."""

import datetime
import logging

import pytest

from milepost.datasets.tables import open_table
from milepost.datasets.tables.dates import parse_date
from milepost.errors import ConfigError
from milepost.tasks.tabular.task import Tabular

DAYS = [datetime.date(2021, 1, 1) + datetime.timedelta(day) for day in range(400)]


@pytest.fixture
def fitted(tmp_path):
    def fit(cells, name="x", labels="01", edition=2, **given):
        rows = [f'"{cell}",{row % 3},{labels[row % len(labels)]}\n' for row, cell in enumerate(cells)]
        (path := tmp_path / "t.csv").write_text(f"{name},other,y\n{''.join(rows)}")
        return Tabular.from_mapping(Tabular.infer({"label": "y", **given}, str(path), edition=edition)), str(path)

    return fit


@pytest.mark.parametrize(
    "form",
    [
        "%Y-%m-%d",
        "%d/%m/%Y",
        "%m/%d/%y",
        "%d %b %Y",
        "%B %d, %Y",
        "%Y-%m-%dT00:00:00Z",
        "%d.%m.%Y 00:00",
        "%Y%m%d",
        "%Y%m%dT000000",
        "%d%b%Y",
        "%Y年%m月%d日",
        "%a, %d %b %Y 00:00:00 EST",
        "%a %b %d 00:00:00 +0000 %Y",
    ],
)
def test_a_later_date_has_its_weekday_and_month_and_comes_later(fitted, form):
    task, _ = fitted([day.strftime(form) for day in DAYS])
    later = {"x": [day.strftime(form) for day in (DAYS[-1], datetime.date(2022, 3, 5))], "other": [0, 0]}
    (chunk,) = open_table(later).read(task.features.number_keys, task.features.text_keys)
    found = task.features.encode(chunk)
    assert [found[f"x_{part}"][1].item() for part in ("weekday", "month", "day")] == [6, 3, 5]
    assert (found["numbers"][1] - found["numbers"][0]).max() == pytest.approx(29 / 115.4, rel=0.01)


@pytest.mark.parametrize("text", ["Apr 2019", "04/2019", "2019-04", "2019Q2", "Q2 2019", "2019年4月"])
def test_a_month_or_a_quarter_is_its_first_day(text):
    assert parse_date(text, "ymd") == datetime.datetime(2019, 4, 1)


def test_the_order_of_day_and_month_is_never_guessed(fitted, caplog):
    cells = [f"0{1 + row % 9}/0{1 + row % 7}/2024" for row in range(63)]
    assert "x_weekday" not in fitted(cells)[0].features.names.values() and "date_dmy" in caplog.text
    task, _ = fitted(cells, types={"x": "date_dmy"})
    with pytest.raises(ConfigError, match="in the order dmy"):
        task.features.encode(next(open_table({"x": ["02/25/2024"], "other": [0]}).read(["other"], ["x"])))


@pytest.mark.parametrize(
    ("name", "cells", "is_feature"),
    [
        ("invoice_id", [*range(1, 200), 7, 7, 9], False),
        ("CustomerID", [row * 7919 % 100_003 for row in range(200)] + [7919], False),
        ("RowNumber", [*range(1, 200), 3], False),
        ("order_no", [f"A{row}" for row in [*range(40), 1, 2]], False),
        ("shop_id", [row % 9 for row in range(200)], True),
        *((name, [row * 7919 % 100_003 for row in range(200)], False) for name in ("USERID", "account_number")),
        ("price_index", [row * 7919 % 100_003 for row in range(200)], True),
        ("paid", [row * 7919 % 100_003 for row in range(200)], True),
    ],
)
def test_an_id_is_no_feature_even_with_repeats(fitted, name, cells, is_feature):
    features = fitted(cells, name)[0].features
    assert (name in features.number_keys + features.text_keys) == is_feature


@pytest.mark.parametrize(
    ("labels", "classes", "rows"),
    [
        (["0", "1", "NA", "?"], ["0", "1"], 20),
        (["yes", "no", "None", "null"], ["no", "yes"], 20),
        (["mild", "severe", "None", "N/A"], ["None", "mild", "severe"], 30),
        (["yes", "no", "none", "n.a."], ["no", "yes"], 20),
        (["mild", "none", "na", "Null"], ["mild", "none"], 20),
        (["0.5", "1.5", "2.5", "NaN"], None, 30),
    ],
)
def test_a_missing_marker_in_the_label_is_a_missing_label(fitted, labels, classes, rows):
    task, path = fitted(range(40), labels=labels)
    assert (task.classes and list(task.classes), len(task.read_data(path, "train"))) == (classes, rows)


def test_a_run_of_the_first_edition_keeps_its_classes_and_features(fitted):
    task, _ = fitted([day.isoformat() for day in DAYS[:30] * 2], labels=["0", "1", "NA"], edition=1)
    assert list(task.classes) == ["0", "1", "NA"] and list(task.features.names.values()) == ["x"]


def test_the_training_files_own_rare_values_bring_no_warning(fitted, caplog):
    task, path = fitted([f"T{row // 3 if row < 120 else row}" for row in range(300)])
    assert len(task.read_data(path, "train")) == 300
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_a_program_that_infers_for_itself_gets_the_features_that_its_runs_have(tmp_path):
    (path := tmp_path / "days.csv").write_text(
        "day,y\n" + "".join(f"2020-01-{n % 28 + 1:02},{n % 2}\n" for n in range(99))
    )
    own, first, today = (
        Tabular.infer({"label": "y"}, str(path), **more) for more in ({}, {"edition": 1}, {"edition": 2})
    )
    assert own == first != today == Tabular.config_settings({"label": "y"}, str(path))
