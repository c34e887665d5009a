"""Importing the Python files that a config or the command line names."""

import importlib.util
import inspect
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from milepost.config.nodes import Node, typed_entries
from milepost.errors import ConfigError, MilepostError, SettingError, did_you_mean, explain


def import_file(path: Path) -> ModuleType:
    """Run a file as `python file.py` would, except that it is not `__main__`."""
    if not path.is_file():
        raise ConfigError(f"{path} does not exist")
    path, name = path.absolute(), path.stem.replace(".", "_")
    while name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return sys.modules[name]
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        del sys.modules[name]
        raise ConfigError(f"{path.name} cannot be imported: {explain(error)}") from error
    cloudpickle.register_pickle_by_value(module)  # So that a sidecar gets this code, and does not run the file again.
    return module


def names_code(text: object) -> bool:
    return isinstance(text, str) and ".py:" in text


def resolve(reference: str) -> Any:
    """What `file.py:name` stands for."""
    file, _, name = reference.rpartition(":")
    module = import_file(Path(file))
    if not hasattr(module, name):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise ConfigError(f"{Path(file).name} has no {name}. {did_you_mean(name, own)}".rstrip())
    return getattr(module, name)


def arguments_for(function: Any, entries: Mapping[str, Node]) -> dict[str, Any]:
    """Config entries as a function's keyword arguments, checked against its signature."""
    parameters = inspect.signature(function).parameters.values()
    named = {item.name: item for item in parameters if item.kind not in (item.VAR_KEYWORD, item.VAR_POSITIONAL)}
    for key in entries:
        if key not in named and not any(item.kind is item.VAR_KEYWORD for item in parameters):
            raise SettingError(key, "is not a setting", did_you_mean(key, named))
    for key, parameter in named.items():
        if parameter.default is parameter.empty and key not in entries:
            raise SettingError(key, "is required")
    simple = {"str": str, "bool": bool}
    return typed_entries(
        entries, {key: simple.get(str(item.annotation), item.annotation) for key, item in named.items()}
    )


def call(function: Any, what: str, **arguments: Any) -> Any:
    try:
        return function(**arguments)
    except MilepostError:
        raise
    except Exception as error:
        raise ConfigError(f"{what} failed: {explain(error)}") from error
