"""The other tools' flags, as changes to a config. They work on Milepost's own configs too."""

from dataclasses import dataclass, replace
from typing import Any

from milepost.config.nodes import Node, merge, node_of
from milepost.errors import ConfigError

_RULES = ("keep_best", "early_stopping", "plateau_metric", "sets")


@dataclass(frozen=True, kw_only=True)
class Flags:
    eval: bool | None = None
    num_train_steps: int | None = None
    checkpoint_every_n: int | None = None
    record_summaries: bool = True
    sample_1_of_n_eval_examples: int | None = None
    eval_on_train_data: bool = False
    sample_1_of_n_eval_on_train_examples: int = 5
    amp: bool = False
    enable_ce: bool = False
    use_vdl: bool | None = None
    vdl_log_dir: str | None = None
    classwise: bool = False

    def applied(self, config: Node, *, training: bool) -> Node:
        logs = self.use_vdl or (self.vdl_log_dir and self.use_vdl is None)
        changes: list[tuple[str, Any, dict[str, Any]]] = [
            ("eval", self.eval is False and config.get("data"), {"eval": {"when": "external"}}),
            ("num_train_steps", self.num_train_steps, {"train": {"max_steps": self.num_train_steps}}),
            (
                "checkpoint_every_n",
                self.checkpoint_every_n,
                {"run": {"save_checkpoints_steps": self.checkpoint_every_n}},
            ),
            ("record_summaries", not self.record_summaries, {"run": {"save_summary_steps": 0}}),
            ("amp", self.amp, {"train": {"precision": "fp16"}}),
            ("enable_ce", self.enable_ce, {"run": {"seed": 0}}),
            ("vdl_log_dir", logs, {"run": {"vdl_log_dir": self.vdl_log_dir or "vdl_log_dir/scalar"}}),
            ("classwise", self.classwise, {"task": {"classwise": True}}),
        ]
        for flag, wanted, settings in changes:
            config = merge(config, node_of(settings, f"--{flag}")) if wanted else config
        if self.eval_on_train_data or (self.sample_1_of_n_eval_examples or 1) > 1:
            config = self._with_sets(config, training)
        return config

    def _with_sets(self, config: Node, training: bool) -> Node:
        if (train := config.get("data", "train")) is None:
            raise ConfigError("--eval_on_train_data and --sample_1_of_n_eval_examples need a config with data.train")
        node, name = config.get("data", "eval"), config.get("eval", "name")
        if node and isinstance(node.value, dict) and "path" not in node.value:
            sets = dict(node.value)
        else:
            sets = {name.as_text() if name else "eval": node} if node else {}
        if (every := self.sample_1_of_n_eval_examples or 1) > 1:
            # Beside a trainer, a sample has a name of its own, so that it does not displace the whole set's scores.
            suffix = "" if training else f"-1-of-{every}"
            sets = {key + suffix: _sampled(item, every, "sample_1_of_n_eval_examples") for key, item in sets.items()}
        if self.eval_on_train_data:
            own = _sampled(train, self.sample_1_of_n_eval_on_train_examples, "eval_on_train_data")
            sets = {**(sets if training else {}), "train": own}
        settings = section.entries("eval") if (section := config.get("eval")) else {}
        settings.pop("name", None)
        if not training:  # Nor does it choose the best model.
            settings = {key: item for key, item in settings.items() if key not in _RULES}
            settings["exporters"] = replace(config, value=[])
        data = replace(config, value={**config.value["data"].value, "eval": replace(config, value=sets)})
        return replace(config, value={**config.value, "data": data, "eval": replace(config, value=settings)})


def _sampled(source: Node, every: int, flag: str) -> Node:
    whole = source if isinstance(source.value, dict) else replace(source, value={"path": source})
    return merge(whole, node_of({"every": every}, f"--{flag}"))
