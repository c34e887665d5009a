"""Opening a config, or the one that a run keeps."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from milepost.api.estimator import Estimator, configured
from milepost.config import slim_files, yaml_files
from milepost.config.foreign import conversion, stand_ins
from milepost.config.foreign.flags import Flags
from milepost.config.from_python import Maker, from_python, maker_in
from milepost.config.from_yaml import Builder, default_model_dir
from milepost.config.nodes import Node, merge, nested, node_of, overrides_of
from milepost.datasets.detection import format_of
from milepost.errors import ConfigError, DamagedError
from milepost.notices import say, warn
from milepost.run.checkpoints import Checkpoint
from milepost.run.directory import Run
from milepost.run.layout import CONFIG, HEADER, is_resolved_config
from milepost.settings import Location
from milepost.slim.wrapping import as_trained, teacher_config_of, with_teacher_task
from milepost.spec.experiment import Experiment
from milepost.spec.specs import EvalSpec, TrainSpec


def _overridden(config: Node, overrides: Sequence[str], laid: Sequence[Node] = (), **literal: str | None) -> Node:
    """`literal` holds values of flags, as `section__key`. They are text, whatever they look like."""
    config = functools.reduce(merge, laid, yaml_files.overridden(config, overrides))
    for name, value in literal.items():
        if value is not None:
            section, key = name.split("__")
            config = merge(config, nested(f"{section}.{key}", Node(value, f"--{key.replace('_', '-')}", Path.cwd())))
    return config


def load_config(
    path: Location, overrides: Mapping[str, Any] | Sequence[str] | None = None, *, model_dir: Location | None = None
) -> tuple[Estimator, TrainSpec, EvalSpec | list[EvalSpec] | None]:
    """Any config that `milepost train` takes, as the arguments of `train_and_evaluate`.

    `overrides` are values by dotted name, or `KEY=VALUE` texts as for `-o`.
    """
    texts, laid = overrides_of(overrides)
    return configured(load_experiment(Path(path), texts, laid=laid, model_dir=str(model_dir) if model_dir else None))


def from_maker(maker: Maker, overrides: Sequence[str], laid: Sequence[Node], model_dir: str) -> Experiment:
    """A function like a Python config's `experiment`."""
    given = _overridden(Node({}, "", Path.cwd()), overrides, laid, run__model_dir=model_dir)
    return from_python(maker, f"{getattr(maker, '__name__', 'experiment')}()", given, lambda _: given)


def load_experiment(
    path: Path,
    overrides: Sequence[str] = (),
    *,
    laid: Sequence[Node] = (),
    model_dir: str | None = None,
    resume: str | None = None,
    training: bool = True,
    flags: Flags | None = None,
    slim: Path | None = None,
    overwrite: bool = False,
    like: Checkpoint | None = None,
) -> Experiment:
    """Without `training`, the training data of a YAML config need not be there. `slim` is laid over the config.

    So are `overrides`, and then `laid`. `like` is what the task must fit, where that may lie outside any run.
    """
    chosen = flags or Flags()
    moves = any(item.partition("=")[0].strip() == "run.model_dir" for item in overrides)
    moves = moves or any(node.get("run", "model_dir") for node in laid)
    if path.name == CONFIG and path.with_name(HEADER).is_file() and not (model_dir or moves):
        model_dir = str(path.parent)  # The run may be a copy, or have been moved.
    elif overwrite and not (model_dir or moves) and path.is_file() and _is_a_runs_copy(path):
        raise ConfigError(
            f"{path} is a copy of a run's {CONFIG}, and names that run. Say with --model-dir which to overwrite."
        )
    over, comments = slim_files.read(slim) if slim else (None, "")
    if comments and training:
        say(comments.rstrip())

    def changed(config: Node, own: Sequence[str], own_run: str | None = None) -> Node:
        if slim and over:
            config = slim_files.laid_over(config, over, slim, own_run or _model_dir(config, path))
        return _overridden(config, own, laid, run__model_dir=model_dir, train__resume=resume)

    if tool := conversion.tool_of(path):
        converted = conversion.convert(path, tool, overrides)
        if not converted.config.get("task"):
            raise ConfigError(f"{path.name} is a slim config. Give it to --slim_config, beside the model's own config.")
        config = changed(converted.config, own := conversion.own_overrides(overrides) if slim else ())
        begun = None if overwrite else Run(_model_dir(config, path))
        if tool == conversion.PADDLE and stand_ins.needs_fcos(config, begun, like):
            converted = conversion.convert(path, tool, overrides, as_fcos=True)
            config = changed(converted.config, own)
        if tool == conversion.PADDLE and training and chosen.eval is None and not config.get("eval", "when"):
            say("without --eval, checkpoints are kept for `milepost evaluate`")
            chosen = replace(chosen, eval=False)
        experiment = _from_foreign(path, replace(converted, config=config), chosen, training, overwrite)
    elif base := (written := _read(path)).get("base"):
        experiment = from_python(
            maker_in(file := Path(base.as_path())),
            f"experiment() in {file.name}",
            _overridden(written, overrides, laid),
            lambda own: chosen.applied(changed(written, overrides, own), training=training),
        )
    else:
        config = chosen.applied(changed(written, overrides), training=training)
        if training and config.get("sweep") and not laid:
            say("the config's sweep section is for `milepost sweep`, and this is one run without it")
        experiment = Builder(config, path.stem, trusted=True, afresh=overwrite, like=like).build(training=training)
    if training and (teacher := teacher_config_of(experiment.task)):
        experiment = experiment.replace(
            task=with_teacher_task(experiment.task, load_experiment(teacher, training=False).task)
        )
    return replace(experiment, resolved=experiment.resolved and comments + experiment.resolved)


def _read(path: Path) -> Node:
    """A YOLO data file is a config by itself, for the default detector."""
    if path.suffix == ".py":
        return node_of({"base": path}, path.name)
    if path.is_file() and format_of(path) == "yolo":
        say(f"{path.name} is a YOLO data file, so a detector is trained on it")
        return node_of({"task": {"kind": "detection"}, "data": {"train": str(path.absolute())}}, path.name)
    return yaml_files.read_config(path)


def _is_a_runs_copy(path: Path) -> bool:
    """Format 1 may have the run's own place in it."""
    return is_resolved_config(text := path.read_bytes()) and b"\n  model_dir: " in text


def _model_dir(config: Node, path: Path) -> str:
    named = config.get("run", "model_dir")
    return str(named.as_path() if named else default_model_dir(path.stem))


def _from_foreign(
    path: Path, converted: conversion.Conversion, flags: Flags, training: bool, afresh: bool
) -> Experiment:
    config, comments = converted.config, converted.comments
    if training:
        say(comments.rstrip())
    if not config.get("data", "train") and (source := config.get("data", "eval")):
        if training:
            raise ConfigError(f"{path.name} names no training data. It can only evaluate, as with --checkpoint_dir.")
        first = source if "path" in source.value else next(iter(source.value.values()))
        config.value["data"].value["train"] = first  # Where the task reads the classes.
    if flags.eval and not config.get("data", "eval"):
        raise ConfigError(f"--eval needs a set to evaluate on, and {path.name} names none")
    if stand_ins.needs_fallback(config, Run(_model_dir(config, path))):
        wanted = config.value["task"].value["backbone"].value
        note = f"{stand_ins.FALLBACK} stands in for {wanted}, whose weights could not be fetched when the run began"
        warn(f"{note}. `-o task.backbone={wanted}` insists on it.")
        config = yaml_files.overridden(config, [f"task.backbone={stand_ins.FALLBACK}"])
        comments += f"# Substituted: {note}.\n"
    builder = Builder(flags.applied(config, training=training), path.stem, trusted=True, afresh=afresh, finds=False)
    experiment = builder.build(training=training)
    return replace(experiment, resolved=f"{comments}{experiment.resolved}")


def experiment_of(
    run: Run,
    config: Path | None,
    overrides: Sequence[str] = (),
    *,
    training: bool = False,
    flags: Flags | None = None,
    slim: Path | None = None,
    like: Checkpoint | None = None,
) -> Experiment:
    """The experiment behind a run: from `config` if one is named, or else from the run's resolved YAML.

    Its task is slimmed as that of `like` was, or that of the newest checkpoint.
    """
    run.refuse_watched()
    if config:
        experiment = load_experiment(
            config, overrides, model_dir=str(run), training=training, flags=flags, slim=slim, like=like
        )
        sound = (item for item in reversed(run.checkpoints.all().values()) if not item.damage)
        with contextlib.suppress(DamagedError):  # Whoever reads that checkpoint reports it.
            if like := like or next(sound, None):
                return experiment.replace(task=as_trained(experiment.task, like))
        return experiment
    run.require()
    if (kept := run.config()) is None:
        raise ConfigError(
            f"{run} was trained from Python. Name the file that has its experiment() with --config. For a loop of "
            "your own, call mp.evaluate_run or mp.verify with model=."
        )
    saved = yaml_files.parse(yaml_files.decode(kept, CONFIG), CONFIG, Path.cwd())
    given = _overridden(Node({}, "", Path.cwd()), overrides).get("data", "eval")
    name, source = saved.get("eval", "name"), saved.get("data", "eval")
    if name and source and given and isinstance(given.value, dict) and "path" not in given.value:
        # A lone set is saved beside its name. To stand among other named sets, it goes under that name.
        saved.value["data"].value["eval"] = replace(source, value={name.as_text(): source})
        del saved.value["eval"].value["name"]
    changed = (flags or Flags()).applied(_overridden(saved, overrides, run__model_dir=str(run)), training=training)
    return Builder(changed, "run", trusted=False).build(training=training)
