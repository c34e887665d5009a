"""From a YAML config to an experiment."""

import contextlib
import dataclasses
import inspect
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from annotated_types import Ge, Lt

from milepost.config import user_code, yaml_files
from milepost.config.data_sets import DataSet, data_set, eval_batch_size, input_fn
from milepost.config.defaults import Begun, Defaults, of_config, of_run
from milepost.config.experiment import check_replacements
from milepost.config.nodes import Node, placed, typed, typed_entries
from milepost.config.objects import take_objects
from milepost.config.recommending import as_tuned, recommended
from milepost.config.slim_files import slimmed_by
from milepost.config.splitting import Chosen, Named, choose, count_shared, usable_test
from milepost.data.batches import Batches
from milepost.errors import ConfigError, SettingError, did_you_mean
from milepost.run.checkpoints import Checkpoint
from milepost.run.directory import Run
from milepost.runtime.distributed.environment import find_placement
from milepost.settings import Settings, hints, validate
from milepost.spec.experiment import TEST, Experiment, located
from milepost.spec.exporters import BestExporter
from milepost.spec.optimizers import Decay
from milepost.spec.specs import EvalSpec, RunConfig, TrainSpec
from milepost.spec.task import Task
from milepost.state.pretrained import is_hub_name
from milepost.tasks import BUILT_IN, built_in

_SECTIONS = ("base", "task", "data", "train", "eval", "run", "slim", "defaults", "sweep")
_TRAIN_BATCHING = ("batch_size", "micro_batches", "shuffle", "workers", "drop_last", "group_by_length")
_LIMITS = ("max_steps", "max_epochs", "max_secs")
_WITH_THE_LENGTH = ("early_stopping", "save_checkpoints_epochs")
_EVAL_BATCHING = ("batch_size", "workers")
_BATCHING_HINTS = hints(Batches) | {"group_by_length": bool}
_FIRST_SET_ONLY = ("exporters", "early_stopping", "keep_best", "plateau_metric")
_AS_THE_FIRST_SET = ("weights", "precision", "gradients", "device", "threads", "save_predictions", "per_example_limit")


class Builder:
    def __init__(
        self,
        config: Node,
        name: str,
        *,
        trusted: bool,
        afresh: bool = False,
        finds: bool = True,
        like: Checkpoint | None = None,
    ) -> None:
        """A config that came out of a run directory is not `trusted`, and may name no code.

        `afresh` says that the run is about to be overwritten. Without `finds`, no split is looked for or held out.
        """
        self._afresh, self._finds, self._like = afresh, finds and trusted, like
        self._config, self._name, self._trusted = config, name, trusted
        if data := config.get("data"):
            self._config = dataclasses.replace(config, value={**config.value, "data": data.expanded("train")})
        self._resolved: dict[str, Any] = {}

    @contextlib.contextmanager
    def _section(self, key: str, entries: dict[str, Node] | None = None) -> Iterator[dict[str, Node]]:
        node = self._config.get(*key.split(".")) if key else self._config
        found = entries if entries is not None else node.entries(key) if node else {}
        try:
            yield dict(found)
        except SettingError as error:
            raise placed(error, key, found, node or self._config) from None

    def build(self, *, training: bool) -> Experiment:
        with self._section("") as sections:
            _check_keys(sections, _SECTIONS)
        with self._section("train") as entries:  # Misspelt keys first: reading the data may take a while.
            _check_keys(entries, [*hints(TrainSpec).keys() - {"input_fn"}, *_TRAIN_BATCHING])
        with self._section("eval") as entries:
            _check_keys(entries, [*hints(EvalSpec).keys() - {"input_fn", "score"}, *_EVAL_BATCHING, "sets"])
        with self._section("run") as entries:
            config = RunConfig.from_mapping(typed_entries(entries, hints(RunConfig)))
        model_dir = config.model_dir or default_model_dir(self._name)
        config = located(dataclasses.replace(config, model_dir=model_dir))
        own = None if self._afresh or not self._trusted else of_run(Run(str(config.model_dir)))
        begun, task_class = self._begun(own), self._task_class()
        sets = self._data(task_class, begun.defaults.edition)
        train_set, eval_sets = sets.train, sets.evals
        task, taken = self._task(task_class, train_set, begun.defaults.task)
        if slim := self._config.get("slim"):
            task = slimmed_by(task, slim)
            self._resolved["slim"] = task.describe()["slim"]
        today = as_tuned(task.config_defaults(), self._config)
        defaults = begun.recipe(today)
        self._resolved["defaults"] = begun.recorded(today, taken)
        train_spec = self._train(task, train_set, defaults) if training else None
        if any(self._config.get("train", key) for key in _LIMITS):  # They belong to the recipe's own length.
            defaults = {key: item for key, item in defaults.items() if key not in _WITH_THE_LENGTH}
        eval_specs = [
            self._eval(task, name, source, index == 0, defaults)
            for index, (name, source) in enumerate(eval_sets.items())
        ]
        saves = config.save_checkpoints_steps or config.save_checkpoints_secs or config.save_checkpoints_epochs
        if not saves and train_spec and train_spec.max_epochs:
            config = dataclasses.replace(config, save_checkpoints_epochs=defaults.get("save_checkpoints_epochs", 1))
        test_set = usable_test(sets, task) if training or sets.test_is_found else sets.test
        test_spec = self._test(task, test_set, eval_specs, defaults) if test_set else None
        if training and self._trusted and own is None:
            others = eval_sets | ({TEST: test_set} if test_set else {})
            count_shared(task_class, train_set, others, drawn=sets.held_out)
        self._resolved["run"] = config.plain("model_dir")  # Or a copy of the file would train, or overwrite, this run.
        resolved = yaml_files.dump({key: self._resolved[key] for key in _SECTIONS if key in self._resolved})
        return Experiment(
            task,
            config,
            train_spec,
            eval_specs,
            test_spec=test_spec,
            resolved=resolved,
            eval_sets=eval_sets,
            edition=begun.defaults.edition,
        )

    def _begun(self, own: Begun | None) -> Begun:
        """The defaults that the config states, or else those of its run, or of the run that it goes on from."""
        if self._config.get("defaults") or not self._trusted:
            with self._section("defaults"):
                return of_config(self._config)
        if own is None and (resume := self._config.get("train", "resume")):
            own = of_run(Run(re.sub(r"/checkpoints/[0-9]+/?$", "", str(resume.as_path()))))
        return own or Begun(defaults=Defaults())

    def _code(self, node: Node, key: str) -> Any:
        self._allow(node.as_path(), key)
        return user_code.resolve(node.as_path())

    def _allow(self, reference: str, key: str) -> None:
        if user_code.names_code(reference) and not self._trusted:
            raise ConfigError(
                f"this run's {key} is your own code ({Path(reference).name}), and reading a run never runs code that "
                "it names. Name its config with --config."
            )

    def _task_class(self) -> type[Task]:
        node = self._config.get("task")
        if (kind := node.expanded("kind").get("kind") if node else None) is None:
            where = node.place if node else self._config.place
            raise ConfigError(f"task.kind is required ({where}). Choose from: {', '.join(BUILT_IN)}, file.py:Class.")
        self._kind = kind.as_path() if user_code.names_code(kind.value) else kind.as_text()
        if isinstance(self._kind, str) and self._kind in BUILT_IN:
            return built_in(self._kind)  # type: ignore[no-any-return]
        if not user_code.names_code(self._kind):
            hint = did_you_mean(str(self._kind), [*BUILT_IN, "file.py:Class"])
            raise ConfigError(f"task.kind cannot be {typed(kind)!r} ({kind.place}). {hint}")
        found = self._code(kind, "task")
        if not (isinstance(found, type) and issubclass(found, Task)):
            raise ConfigError(f"task.kind must name a subclass of mp.Task, and {kind.value} is none ({kind.place})")
        if inspect.isabstract(found):
            raise ConfigError(f"{found.__name__} must define {' and '.join(sorted(found.__abstractmethods__))}")
        return found

    def _task(self, cls: Any, train_set: DataSet, kept: Mapping[str, Any] | None) -> tuple[Task, Mapping[str, Any]]:
        """And the settings that it takes where the config is silent, which are those `kept` by a run that has begun."""
        node = self._config.get("task")
        assert node
        taken = kept or {}
        with self._section("task", node.expanded("kind").entries("task")) as entries:
            del entries["kind"]
            if issubclass(cls, Settings):
                _check_keys(entries, hints(cls))
                given = typed_entries(entries, hints(cls))
                if kept is None and self._finds and self._kind in BUILT_IN and not user_code.names_code(train_set.path):
                    taken = recommended(self._kind, given, train_set, self._config, self._like)
                task: Any = cls.from_mapping(self._completed(cls, {**taken, **given}, train_set))
                settings = task.plain()
            else:
                settings = self._completed(cls, user_code.arguments_for(cls, entries), train_set)
                task = user_code.call(cls, f"building {cls.__name__}", **settings)
        self._resolved["task"] = {"kind": self._kind, **settings}
        return task, taken

    def _completed(self, cls: Any, given: Mapping[str, Any], train_set: DataSet) -> Any:
        # A run's own config is complete, and reading the data could fetch what it names.
        reads = self._trusted and not user_code.names_code(train_set.path)
        return cls.config_settings(given, train_set.path, **train_set.options) if reads else given

    def _data(self, task: type[Task], edition: int) -> Chosen:
        with self._section("data") as entries:
            _check_keys(entries, ("train", "eval", "eval_fraction", "folds", "fold", TEST))
            if (train := self._config.get("data", "train")) is None:
                raise SettingError("train", "is required")
            node, name = self._config.get("data", "eval"), self._config.get("eval", "name")
            label, test = str(name.as_text()) if name else "eval", self._config.get("data", TEST)
            if node and isinstance(node.value, dict) and "path" not in node.value:
                if name:
                    raise ConfigError(f"eval.name cannot be set where data.eval's keys name the sets ({name.place})")
                listed = {key: item for key, item in node.value.items() if item.value is not None}
                evals = {key: data_set(item, f"data.eval.{key}", task) for key, item in listed.items()}
            else:
                evals = {label: data_set(node, "data.eval", task)} if node else {}
            if test and TEST in (label, *evals):
                raise SettingError(TEST, "cannot be set beside an evaluation that is named test")
            fraction = self._config.get("data", "eval_fraction")
            named = Named(
                train=data_set(train, "data.train", task),
                evals=evals,
                test=data_set(test, "data.test", task) if test else None,
                fraction=validate("eval_fraction", Decay, fraction.value) if fraction else None,
                fold=_fold(typed_entries(entries, {})),
                silent=frozenset(["eval", *[TEST] * (label != TEST)]).difference(entries),
            )
            given = self._config.value["task"].expanded("kind").entries("task")
            settings = typed_entries(given, hints(task) if issubclass(task, Settings) else {})
            chosen = choose(named, task, settings, label, edition=edition, finds=self._finds)
        train_set, eval_sets = chosen.train, chosen.evals
        section = self._config.get("eval")
        if not eval_sets and section and any(node.place != "--eval" for node in section.entries("eval").values()):
            raise ConfigError(f"eval has settings, and data.eval names no set to evaluate on ({section.place})")
        if self._trusted:  # The command line may narrow a run's own config to fewer sets.
            with self._section("eval.sets") as entries:
                _check_keys(entries, eval_sets)
        sets = {key: item.plain() for key, item in eval_sets.items()}
        self._resolved["data"] = {
            "train": train_set.plain(),
            "eval": next(iter(sets.values())) if len(sets) == 1 else sets,
        }
        self._resolved["eval"] = {"name": next(iter(sets))} if len(sets) == 1 else {}
        return chosen

    def _test(
        self, task: Task, source: DataSet, eval_specs: Sequence[EvalSpec], defaults: Mapping[str, Any]
    ) -> EvalSpec:
        """It is computed as the first evaluation is, but on the whole set and with none of its rules."""
        self._allow(source.path, "test data")
        self._resolved["data"][TEST] = source.plain()
        size = self._resolved["eval"].get("batch_size") or defaults.get("eval_batch_size", eval_batch_size(task))
        like = {key: getattr(spec, key) for spec in eval_specs[:1] for key in _AS_THE_FIRST_SET}
        return EvalSpec(input_fn(source.reader(task, "eval"), {"batch_size": size}), name=TEST, **like)

    def _train(self, task: Task, source: DataSet, defaults: Mapping[str, Any]) -> TrainSpec:
        self._allow(source.path, "training data")
        with self._section("train") as entries:
            batching = {"batch_size": defaults.get("batch_size", 32)} | _take(entries, _TRAIN_BATCHING)
            hooks, hook_settings = take_objects(entries, "hooks", self._code)
            settings = typed_entries(entries, hints(TrainSpec))
            weights = entries.get("pretrain_weights")
            if weights and is_hub_name(str(weights.value)) and not Path(settings["pretrain_weights"]).parent.exists():
                settings["pretrain_weights"] = weights.value
            if not settings.keys() & {*_LIMITS}:
                settings["max_epochs"] = defaults.get("max_epochs", 10)
            settings = {key: defaults[key] for key in ("ema_decay", "clip_norm") if key in defaults} | settings
            check_replacements(task, entries, {key: item for key, item in settings.items() if key not in defaults})
            if "optimizer" in defaults:
                settings["optimizer"] = _over_default(defaults["optimizer"], settings.get("optimizer"))
            if "schedule" in defaults and any(
                settings.get(key) for key in ("max_steps", "max_epochs", "schedule_steps")
            ):
                given = settings.get("schedule", {})
                settings["schedule"] = None if given is None else _over_default(defaults["schedule"], given)
            data = input_fn(
                source.reader(task, "train"), batching, training=True, in_pairs=defaults.get("in_pairs", False)
            )
            spec = TrainSpec.from_mapping({"input_fn": data, "hooks": hooks, **settings})
        self._resolved["train"] = {**batching, **spec.plain("input_fn", "hooks"), "hooks": hook_settings}
        return spec

    def _eval(self, task: Task, name: str, source: DataSet, first: bool, defaults: Mapping[str, Any]) -> EvalSpec:
        self._allow(source.path, "evaluation data")
        with self._section("eval") as shared, self._section("eval.sets") as sets:
            own = sets[name].entries(f"eval.sets.{name}") if name in sets else {}
            shared = {
                key: node
                for key, node in shared.items()
                if key not in ("sets", "name") and (first or key not in _FIRST_SET_ONLY)
            }
        with self._section(f"eval.sets.{name}" if own else "eval", shared | own) as entries:
            batching = {"batch_size": defaults.get("eval_batch_size", eval_batch_size(task))}
            batching |= _take(entries, _EVAL_BATCHING)
            by_default = first and "exporters" not in entries
            exporters, exporter_settings = take_objects(entries, "exporters", self._code)
            hooks, hook_settings = take_objects(entries, "hooks", self._code)
            settings = typed_entries(entries, hints(EvalSpec))
            unlabelled = settings.get("save_prediction_only")
            if by_default and "metric" in defaults and not unlabelled:
                exporters, exporter_settings = (
                    [BestExporter(metric=defaults["metric"])],
                    [{"kind": "best", "metric": defaults["metric"]}],
                )
            follows = first and not unlabelled and settings.get("when", "inline") in ("inline", "sidecar")
            if follows and "early_stopping" in defaults:
                settings.setdefault("early_stopping", defaults["early_stopping"])
            data = input_fn(source.reader(task, "predict" if unlabelled else "eval"), batching)
            spec = EvalSpec.from_mapping(
                {**settings, "input_fn": data, "name": name, "hooks": hooks, "exporters": exporters}
            )
        plain = spec.plain("name", *spec.CODE) | {
            "exporters": exporter_settings,
            "hooks": hook_settings,
        }
        self._note_eval(name, batching | plain, first)
        return spec

    def _note_eval(self, name: str, settings: Mapping[str, Any], first: bool) -> None:
        """The first set's settings are the shared ones, so that an override of those still reaches every set."""
        shared = self._resolved["eval"]
        if first:
            shared.update(settings)
        elif own := {
            key: item for key, item in settings.items() if (item if key in _FIRST_SET_ONLY else item != shared[key])
        }:
            shared.setdefault("sets", {})[name] = own


def default_model_dir(name: str) -> str:
    return find_placement().model_dir or str(Path.cwd() / "runs" / name)


def _check_keys(entries: Iterable[str], known: Iterable[str]) -> None:
    for key in entries:
        if key not in known:
            raise SettingError(key, "is not a setting", did_you_mean(key, known))


def _fold(data: Mapping[str, Any]) -> tuple[int, int] | None:
    if data.get("folds") is data.get("fold") is None:
        return None
    count = validate("folds", Annotated[int, Ge(2)], data.get("folds"))
    return validate("fold", Annotated[int, Ge(0), Lt(count)], data.get("fold")), count


def _take(entries: dict[str, Node], keys: Iterable[str]) -> dict[str, Any]:
    taken = typed_entries({key: entries.pop(key) for key in keys if key in entries}, _BATCHING_HINTS)
    return {key: value for key, value in taken.items() if value is not None}


def _over_default(default: Mapping[str, Any], given: Any) -> Any:
    """Changing one value keeps the rest of the recipe. Another optimizer or schedule keeps none of it."""
    given = {} if given is None else {"name": given} if isinstance(given, str) else given
    same = isinstance(given, dict) and str(given.get("name", default["name"])).lower() == default["name"]
    return {**default, **given} if same else given
