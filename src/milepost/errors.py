"""Every error that Milepost raises on purpose. The command line prints these without a traceback."""

import difflib
import importlib
import re
import signal
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType


def printable(text: str) -> str:
    """Without the control codes that a terminal would obey."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", text)


class MilepostError(Exception):
    """The run, or a check on it, failed."""

    exit_code = 1

    def __str__(self) -> str:
        return printable(super().__str__())


class ConfigError(MilepostError, ValueError):
    """Wrong usage, settings or data."""

    exit_code = 2


class SettingError(ConfigError):
    """One setting is wrong. The key stays apart from the problem, so that a config file can add where it stands."""

    def __init__(self, key: str, problem: str, hint: str = "") -> None:
        super().__init__(key, problem, hint)
        self.key, self.problem, self.hint = key, problem, hint

    def __str__(self) -> str:
        return printable(f"{self.key} {self.problem}. {self.hint}".rstrip())


class RunBusyError(ConfigError):
    """Another trainer holds the run."""


class LockstepError(ConfigError):
    """A plateau scheduler has no evaluation that keeps in step with training."""


class StoreError(MilepostError):
    """The run directory could not be read or written."""


class RequestError(StoreError, OSError):
    """A disk or a remote store refused a request, or did not answer in time."""


class DamagedError(StoreError):
    """A file is not what its manifest says."""


class FormatError(StoreError):
    """A newer Milepost wrote this."""


class MismatchError(MilepostError):
    """A checkpoint does not give back the model that was trained."""


class NonFiniteError(MilepostError):
    """A loss, a gradient or a weight is NaN or infinite."""


class EvaluationError(MilepostError):
    """Some evaluations or exports failed. Raised once all the others are done."""


class ExportError(MilepostError):
    """A model cannot be exported, or its export does not give the model's outputs."""


class PeerError(MilepostError):
    """Another process of the job failed, died or cannot be reached. The job must be started again."""


class Interrupted(SystemExit):
    """A signal stopped the work. Uncaught, it exits with 128 and the signal's number, such as 143 for SIGTERM."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(128 + signal_number)
        self.signal = signal.Signals(signal_number)


def near_miss(word: str, choices: Iterable[str], prefix: str = "") -> str:
    """A hint with the nearest choice. Empty if none is near."""
    lowered = {choice.lower(): choice for choice in sorted(choices)}
    near = difflib.get_close_matches(word.lower(), lowered, n=1)
    return f"Did you mean {prefix}{lowered[near[0]]}?" if near else ""


def did_you_mean(word: str, choices: Iterable[str], prefix: str = "") -> str:
    """A hint with the nearest choice, or with all of them if none is near."""
    known = sorted(choices)
    return near_miss(word, known, prefix) or (f"Choose from: {', '.join(known)}." if known else "")


def some(names: Iterable[object], most: int = 5) -> str:
    """The first few of a list that may be long."""
    listed = [str(name) for name in names]
    return ", ".join(listed[:most]) + (f" and {len(listed) - most} more" if len(listed) > most else "")


def explain(error: BaseException) -> str:
    """An error in one line, with the innermost place outside any library, which is usually the user's own code."""
    if isinstance(error, MilepostError):
        return str(error)
    place = users_place(traceback.extract_tb(error.__traceback__))
    return printable(f"{type(error).__name__}: {error}" + (f" ({place})" if place else ""))


def users_place(stack: traceback.StackSummary) -> str | None:
    """The innermost file and line outside any library."""
    for frame in reversed(stack):
        path = Path(frame.filename)
        if not (path.is_relative_to(Path(__file__).parent) or "lib" in path.parts or frame.filename.startswith("<")):
            return f"{path.name}, line {frame.lineno}"
    return None


def require(module: str, extra: str) -> ModuleType:
    """Import a module that one of the package's extras installs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ConfigError(
            f"{module} cannot be imported ({error}). It comes with Milepost's `{extra}` extra: "
            f"run `pip install '.[{extra}]'` in a clone."
        ) from error
