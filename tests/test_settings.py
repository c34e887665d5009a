import sys

import milepost as mp

from support import eval_data, train


def test_a_run_starts_without_tensorboards_slow_imports(run, monkeypatch):
    for name in ("tensorboard.summary", "tensorboard.summary.writer.record_writer"):
        monkeypatch.setitem(sys.modules, name, None)  # Importing it now fails.
    spec = mp.EvalSpec(eval_data(), name="val", hooks=[mp.Hook()], exporters=[mp.BestExporter(metric="accuracy")])
    metrics, _ = train(run, evals=spec, clip_norm=1.0, config={"seed": 3})
    assert metrics.result.step == 10
