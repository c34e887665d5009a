import itertools
import math
import sys
from pathlib import Path

import numpy as np

import milepost as mp
from milepost import settings
from milepost.tasks.detection.task import Detection
from milepost.tasks.images import ImageClassification

from support import eval_data, train

GROUPS = [mp.RunConfig, mp.TrainSpec, mp.EvalSpec, mp.Batches, mp.OptimizerSpec, mp.ScheduleSpec]
GROUPS += [mp.EarlyStopping, Detection, ImageClassification]
SINGLE = [
    None,
    True,
    False,
    -1,
    0,
    1,
    3,
    2**63,
    -0.5,
    0.0,
    0.5,
    1.0,
    2.0,
    math.inf,
    math.nan,
    np.int64(3),
    np.float64(1),
]
SINGLE += ["", "auto", "flip", b"a", Path("a"), print, mp.Hook(), mp.BestExporter(), {"a": 1.0}]
VALUES = [*SINGLE, [], (), *([item] for item in SINGLE), *((item, 1) for item in SINGLE)]


def test_what_is_taken_without_asking_pydantic_is_what_pydantic_would_give():
    hints = {hint for group in GROUPS for hint in settings.hints(group).values() if not settings.group_in(hint)}
    taken = [pair for pair in itertools.product(hints, VALUES) if settings._plainly_fits(*pair)]
    assert len(taken) > 100
    for hint, value in taken:
        assert repr(settings.validate("it", hint, value)) == repr(settings._judged("it", hint, value)), hint


def test_a_run_with_plain_settings_starts_without_the_slow_imports(run, monkeypatch):
    for name in ("pydantic", "tensorboard.summary", "tensorboard.summary.writer.record_writer"):
        monkeypatch.setitem(sys.modules, name, None)  # Importing it now fails.
    spec = mp.EvalSpec(eval_data(), name="val", hooks=[mp.Hook()], exporters=[mp.BestExporter(metric="accuracy")])
    metrics, _ = train(run, evals=spec, clip_norm=1.0, config={"seed": 3})
    assert metrics.result.step == 10
