"""Which evaluations a command runs: those of the config, one of them, or a new one on other data."""

import dataclasses

from milepost.cli.results import without_rules
from milepost.config.data_sets import eval_batch_size, input_fn
from milepost.config.splitting import later_set
from milepost.errors import ConfigError, did_you_mean
from milepost.spec.experiment import TEST, Experiment
from milepost.spec.specs import EvalSpec


def chosen_evaluations(
    experiment: Experiment, name: str | None, data: str | None, unlabelled: bool, *, of_export: bool = False
) -> list[EvalSpec]:
    """An export's result is never recorded under the name of a run's own evaluation, so it may take any name."""
    specs, task = list(experiment.eval_specs), experiment.task
    if data:
        if not of_export and name in (*(spec.label for spec in specs), *experiment.run().ledger().declared):
            raise ConfigError(
                f"{name} is the run's own evaluation, and other data under that name would choose its best model. "
                "Give --data a new --name. To change the run's own data, use -o data.eval=PATH."
            )
        source = later_set(type(task), data, TEST if name == TEST else "val", experiment.edition)
        read = source.reader(task, "predict" if unlabelled else "eval")
        like = without_rules(specs[0]) if specs else EvalSpec(read)
        return [
            dataclasses.replace(
                like, input_fn=input_fn(read, {"batch_size": eval_batch_size(task)}), score=None, name=name
            )
        ]
    specs += [experiment.test_spec] if experiment.test_spec and name == TEST else []
    known = [spec.label for spec in specs]
    if name and name not in known:
        raise ConfigError(f"there is no evaluation {name!r}. {did_you_mean(name, known)}")
    return [spec for spec in specs if not name or spec.label == name]
