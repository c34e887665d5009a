"""`evaluate --output_eval` and `--json_eval`: PaddleDetection's `bbox.json`, which is COCO results JSON."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from milepost.cli.results import predicting_only
from milepost.cli.score import score
from milepost.errors import ConfigError, did_you_mean
from milepost.notices import say
from milepost.run.directory import Run
from milepost.run.layout import check_output
from milepost.storage.files import LocalFiles

if TYPE_CHECKING:
    from milepost.api.estimator import Estimator
    from milepost.spec.experiment import Experiment
    from milepost.spec.specs import EvalSpec

_FILE = "bbox.json"


def require_detection(experiment: "Experiment", flag: str) -> Any:
    from milepost.tasks.detection.task import Detection

    if not isinstance(experiment.task, Detection):
        raise ConfigError(f"{flag} is for the detection task")
    return experiment.task


def check_place(experiment: "Experiment", folder: Path, data: str | None) -> None:
    require_detection(experiment, "--output_eval")
    paths = [item.path for item in experiment.eval_sets.values()]
    check_output(folder / _FILE, [data, *(path for path in paths if isinstance(path, str))])


def save(estimator: "Estimator", spec: "EvalSpec", step: int | None, folder: Path) -> None:
    from milepost.api.estimator import evaluate_run

    run = Run(estimator.model_dir)
    step = step or max(run.checkpoints.all())
    for results in evaluate_run(estimator, predicting_only([spec]), step=step).values():
        saved = next(result.predictions for result in results if result.step == step)
        assert saved
        LocalFiles(str(folder)).publish(_FILE, run.store.chunks(saved))
        say(f"wrote the boxes of step {step} to {folder / _FILE}")


def score_saved(experiment: "Experiment", folder: Path, name: str | None, data: str | None, as_json: bool) -> None:
    task, sets = require_detection(experiment, "--json_eval"), experiment.eval_sets
    if not data and not sets:
        raise ConfigError("--json_eval needs labels: a YAML config's data.eval, or --data")
    if not data and name and name not in sets:
        raise ConfigError(f"there is no evaluation {name!r}. {did_you_mean(name, sets)}")
    truth: Any = data or sets[name or next(iter(sets))].path
    options = {} if data else sets[name or next(iter(sets))].options
    voc = task.metric == "voc"
    score(
        truth,
        folder / _FILE,
        metric=task.metric,
        map_type=task.map_type if voc else None,
        iou=task.iou_threshold if voc else None,
        classwise=task.classwise,
        max_detections=task.max_detections,
        overrides=[f"{key}={value}" for key, value in options.items()],
        as_json=as_json,
    )
