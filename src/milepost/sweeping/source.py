"""The config of a sweep, and how one trial's experiment comes of it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from milepost.config import user_code, yaml_files
from milepost.config.foreign.conversion import tool_of
from milepost.config.nodes import Node, merge, nested, node_of, typed

if TYPE_CHECKING:
    from milepost.spec.experiment import Experiment


@dataclass(frozen=True, kw_only=True)
class Source:
    config: Path | Callable[..., Any]
    overrides: Sequence[str] = ()
    laid: Sequence[Node] = ()
    space: Mapping[str, Node] = field(default_factory=dict)
    """Where each swept setting was written, for its errors and its relative paths."""

    def section(self) -> Node:
        """`sweep`: a YAML config's, over the dictionary of that name in a Python config."""
        written = Node({}, "the config", Path.cwd())
        if isinstance(path := self.config, Path) and not tool_of(path):
            written = node_of({"base": path}, path.name) if path.suffix == ".py" else yaml_files.read_config(path)
        if base := written.get("base"):
            own = getattr(user_code.import_file(file := Path(base.as_path())), "sweep", None)
            if isinstance(own, Mapping):
                written = merge(node_of({"sweep": own}, file.name, file.parent), written)
        changed = self._changed(written, {})
        return changed.get("sweep") or Node({}, written.place, written.folder)

    def _changed(self, config: Node, settings: Mapping[str, Any]) -> Node:
        return functools.reduce(merge, self._nodes(settings), yaml_files.overridden(config, self.overrides))

    def _nodes(self, settings: Mapping[str, Any]) -> list[Node]:
        """`train.optimizer` comes before `train.optimizer.lr`, which it would replace."""
        nodes = list(self.laid)
        for key in sorted(settings, key=lambda key: key.count(".")):
            where = self.space.get(key, Node(None, "the sweep", Path.cwd()))
            nodes.append(nested(key, node_of(settings[key], where.place, where.folder)))
        return nodes

    def load(self, model_dir: str, settings: Mapping[str, Any]) -> "Experiment":
        from milepost.config.load import from_maker, load_experiment

        texts, laid = [text for text in self.overrides if not text.strip().startswith("sweep.")], self._nodes(settings)
        if isinstance(self.config, Path):
            return load_experiment(self.config, texts, laid=laid, model_dir=model_dir)
        return from_maker(self.config, texts, laid, model_dir)

    def as_config(self, settings: Mapping[str, Any]) -> str | None:
        """For a Python file: YAML that has it as its base."""
        if not isinstance(self.config, Path):
            return None
        changes = typed(self._changed(Node({}, "", Path.cwd()), settings))
        return yaml_files.dump({"base": str(self.config), **{key: changes[key] for key in changes if key != "sweep"}})
