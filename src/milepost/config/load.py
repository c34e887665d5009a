"""Opening a config, or the one that a run keeps."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from milepost.config import yaml_files
from milepost.config.experiment import Experiment
from milepost.config.from_python import from_python
from milepost.config.from_yaml import Builder
from milepost.config.nodes import Node, merge
from milepost.errors import ConfigError
from milepost.store.run import CONFIG, Run


def _overridden(config: Node, overrides: Sequence[str], **literal: str | None) -> Node:
    """`literal` holds values of flags, as `section__key`. They are text, whatever they look like."""
    config = yaml_files.overridden(config, overrides)
    for name, value in literal.items():
        if value is not None:
            section, key = name.split("__")
            flag = Node(value, f"--{key.replace('_', '-')}", Path.cwd())
            config = merge(config, replace(flag, value={section: replace(flag, value={key: flag})}))
    return config


def load_experiment(
    path: Path,
    overrides: Sequence[str] = (),
    *,
    model_dir: str | None = None,
    resume: str | None = None,
    training: bool = True,
) -> Experiment:
    """Without `training`, the training data of a YAML config need not be there."""
    python = path.suffix == ".py"
    config = Node({}, path.name, Path.cwd()) if python else yaml_files.read_config(path)
    config = _overridden(config, overrides, run__model_dir=model_dir, train__resume=resume)
    return from_python(path, config) if python else Builder(config, path.stem, trusted=True).build(training=training)


def experiment_of(
    run: Run, config: Path | None, overrides: Sequence[str] = (), *, training: bool = False
) -> Experiment:
    """The experiment behind a run: from `config` if one is named, or else from the run's resolved YAML."""
    if config:
        return load_experiment(config, overrides, model_dir=str(run), training=training)
    run.require()
    try:
        text = yaml_files.decode(run.store.read(CONFIG), CONFIG)
    except FileNotFoundError:
        raise ConfigError(
            f"{run} was trained from Python. Name the file that has its experiment() with --config."
        ) from None
    saved = yaml_files.parse(text, CONFIG, Path.cwd())
    given = _overridden(Node({}, "", Path.cwd()), overrides).get("data", "eval")
    name, source = saved.get("eval", "name"), saved.get("data", "eval")
    if name and source and given and isinstance(given.value, dict) and "path" not in given.value:
        # A lone set is saved beside its name. To stand among other named sets, it goes under that name.
        saved.value["data"].value["eval"] = replace(source, value={name.as_text(): source})
        del saved.value["eval"].value["name"]
    changed = _overridden(saved, overrides, run__model_dir=str(run))
    return Builder(changed, "run", trusted=False).build(training=training)
