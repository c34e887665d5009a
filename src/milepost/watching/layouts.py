"""How trainers name their checkpoints: from a folder's files to the checkpoints in it, and their steps."""

import contextlib
import dataclasses
import functools
import glob
import itertools
import os
import re
import stat
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from milepost.errors import SettingError
from milepost.watching import formats

_STEP = r"([0-9]{1,18})"
_TRAINER_STATE = "trainer_state.json"
_TRAINERS_OWN = (_TRAINER_STATE, "training_args.bin")
_LIGHTNINGS_FOLDER = re.compile(r"(.*/)?(lightning_logs|version_[0-9]+|checkpoints)|.*=.*(?<!\.ckpt)", re.DOTALL)
_WEIGHTS = re.compile(
    r".*(\.(ckpt|pt|pth|pth\.tar|safetensors|keras|h5|hdf5|pdparams|index|msgpack|onnx)"
    r"|(model|weights|checkpoint|ckpt|final|best|last)[^/]*\.(bin|pb|pkl|tar|pdz))",
    re.DOTALL,
)
_MOST_DEPTH, _MOST_FOLDERS = 6, 2000


class Stamp(NamedTuple):
    """What tells one version of a file from another, on every host. A new hard link changes neither."""

    size: int
    modified: int

    @classmethod
    def of(cls, found: os.stat_result) -> "Stamp":
        return cls(found.st_size, found.st_mtime_ns)


@dataclass(frozen=True, kw_only=True)
class Sighting:
    """One checkpoint as it is now, whole or not. Names are relative to the watched folder."""

    step: int | None
    entry: str
    """What the trainer's own tools open: a file, a folder or a prefix."""
    files: Mapping[str, Stamp]
    extras: frozenset[str] = frozenset()
    """Files that may come late and decide no score, such as a rank's random state."""
    marker: str | None = None
    """The file that is written last."""
    lacks: str | None = None
    """A part without which it cannot be whole."""
    version: int = 0
    """Of two with one step, the higher counts."""
    reused: bool = False
    """Its name has no step in it, so the next checkpoint may be written over it."""

    @functools.cached_property
    def core(self) -> dict[str, Stamp]:
        return {name: stamp for name, stamp in self.files.items() if name not in self.extras}

    @property
    def modified(self) -> int:
        return max((stamp.modified for stamp in self.core.values()), default=0)

    def adds_to(self, earlier: "Sighting") -> bool:
        """Whether it has a new or changed file, or the same files are now known to lack nothing."""
        if self.files == earlier.files:
            return bool(earlier.lacks) and not self.lacks
        return not self.files.items() <= earlier.files.items()


@dataclass(frozen=True)
class Layout:
    name: str
    find: Callable[[Path, Sequence[str]], Iterable[Sighting]]
    regular: bool = False
    """Its trainers save at fixed intervals and delete the oldest first, so a gap shows what was missed."""
    listed: Callable[[Path], set[int]] = lambda _: set()
    """The steps that the trainer says it has saved."""


def names_in(folder: Path) -> list[str]:
    try:
        return sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except (FileNotFoundError, NotADirectoryError):
        return []


def stamps(folder: Path, *names: str) -> dict[str, Stamp]:
    """These files, and all in these folders. Whatever is deleted meanwhile is left out."""
    found: dict[str, Stamp] = {}
    for name in names:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            status = os.stat(path := f"{folder}/{name}")
            if stat.S_ISREG(status.st_mode):
                found[name] = Stamp.of(status)
            elif stat.S_ISDIR(status.st_mode) and not _loops(path):
                found |= stamps(folder, *(f"{name}/{inner}" for inner in sorted(os.listdir(path))))
    return found


def _loops(path: str) -> bool:
    return os.path.islink(path) and Path(path).parent.resolve().is_relative_to(Path(path).resolve())


def step_in(stem: str) -> int | None:
    """The step or epoch in a name such as `weights.07-0.35` or `resnet50_epoch3`. None if it is not plain which."""
    named = re.sub(r"=[0-9]+\.[0-9]*[1-9][0-9]*", "", stem)  # Scores, as in `loss_step=0.35`.
    for label in ("step|iter", "epoch"):
        if match := re.search(rf"(?:{label})[=_.-]?{_STEP}(?![0-9])", named, re.IGNORECASE):
            return int(match[1])
    bare = re.sub(r"(?<![^\W_])[0-9]+\.[0-9]+|(?<![0-9])[0-9]\.[0-9]+", "", stem)  # Scores.
    numbers = re.findall(rf"(?:(?<![^\W_])|ckpt|checkpoint|model|weights){_STEP}(?![^\W_])", bare)
    return int(numbers[0]) if len(numbers) == 1 else None


def _tensorflow_step(prefix: str) -> int | None:
    return int(match[1]) if (match := re.search(rf"(?<![0-9])-{_STEP}$", prefix)) else step_in(prefix)


def _tensorflow(folder: Path, names: Sequence[str]) -> Iterator[Sighting]:
    groups: dict[str, list[str]] = {}
    for name in names:
        if match := re.fullmatch(r"(.+)\.(?:index|meta|data-\d+-of-\d+)", name, re.DOTALL):
            groups.setdefault(match[1], []).append(name)
    graphs = any(name == "graph.pbtxt" or name.endswith(".meta") for name in names)  # A Saver adds .meta last.
    for prefix, members in groups.items():
        files, index, meta = stamps(folder, *members), f"{prefix}.index", f"{prefix}.meta"
        counts = [int(name.rpartition("-")[2]) for name in files if name not in (index, meta)]
        if counts or index in files:
            complete = counts and len(counts) >= max(counts)
            yield Sighting(
                step=_tensorflow_step(prefix),
                entry=prefix,
                files=files,
                extras=frozenset([meta]),
                marker=meta if graphs else index,
                lacks=index if index not in files else None if complete else "a data file",
            )


def _tensorflow_listed(folder: Path) -> set[int]:
    try:
        with (folder / "checkpoint").open(errors="replace") as file:
            paths = re.findall(r'model_checkpoint_paths?: *"(.*)"', file.read(2**24))
    except OSError:
        return set()
    return {step for path in paths if (step := _tensorflow_step(path.rpartition("/")[2])) is not None}


def _hugging_face(folder: Path, names: Sequence[str]) -> Iterator[Sighting]:
    """Accelerate and `save_pretrained` loops use these names too, without the `Trainer`'s own files.

    One such folder may be the `Trainer`'s first save, under way. A second shows that none will come.
    """
    found = {name: stamps(folder, name) for name in names if re.fullmatch(rf"checkpoint-{_STEP}", name)}
    by_trainer = any(f"{name}/{own}" in files for name, files in found.items() for own in _TRAINERS_OWN)
    stateless = not by_trainer and sum(map(bool, found.values())) > 1
    lack = f"{_TRAINER_STATE}. If the trainer writes none, say --pattern 'checkpoint-{{step}}'."
    for name, files in found.items():
        state = f"{name}/{_TRAINER_STATE}"
        yield Sighting(
            step=int(name.rpartition("-")[2]),
            entry=name,
            files=files,
            extras=frozenset(file for file in files if file.startswith(f"{name}/rng_state")),
            marker=state,
            lacks=None if stateless or state in files else lack,
        )


@functools.lru_cache(maxsize=2**14)
def _step_inside(read: Callable[[Path], int | None], path: Path, _: Stamp | None) -> int | None:
    """Read once for each version of the file."""
    return read(path)


def _paddle(folder: Path, names: Sequence[str]) -> Iterator[Sighting]:
    """`best_model` repeats an epoch that has a file of its own, and `model_final` stands for the last epoch."""
    stems = [name.removesuffix(".pdparams") for name in names if name.endswith(".pdparams")]
    steps = {stem: step_in(stem) for stem in stems if stem != "best_model"}
    for stem, step in steps.items():
        extras = [f"{stem}.{suffix}" for suffix in ("pdema", "pdopt", "pdstates")]
        files, optimizer = stamps(folder, f"{stem}.pdparams", *extras), f"{stem}.pdopt"
        if final := stem == "model_final":
            step = _step_inside(formats.paddle_epoch, folder / optimizer, files.get(optimizer))
            if step is None:
                step = max((other for other in steps.values() if other is not None), default=-1) + 1
        yield Sighting(
            step=step,
            entry=f"{stem}.pdparams",
            files=files,
            extras=frozenset(extras),
            marker=optimizer,
            reused=final,
        )


def _with_lightnings_folders(folder: Path, names: Iterable[str]) -> Iterator[str]:
    """Its logger makes folders, and so does a slash in a metric's name, as in `epoch=1-val/loss=0.35.ckpt`."""
    for name in names:
        yield name
        if _LIGHTNINGS_FOLDER.fullmatch(name) and name.count("/") < _MOST_DEPTH:
            yield from _with_lightnings_folders(folder, (f"{name}/{inner}" for inner in names_in(folder / name)))


def _lightning(folder: Path, names: Sequence[str]) -> Iterator[Sighting]:
    """A name that is taken gets `-v1`, so that is the later training. `last.ckpt` has its step only inside."""
    for name in _with_lightnings_folders(folder, names):
        if match := re.fullmatch(r"((?:[^=/]*/)*)(.+?)(?:-v([0-9]+))?\.ckpt", name, re.DOTALL):
            files, named = stamps(folder, name), step_in(match[2])
            logged = re.search(r"version_([0-9]{1,6})/", match[1])
            training = _MOST_FOLDERS * int(logged[1]) if logged else 0
            plain = re.search(r"(?<!\w)step=", name)
            inside = None if plain else _step_inside(formats.lightning_step, folder / name, files.get(name))
            yield Sighting(
                step=named if inside is None else inside,
                entry=name,
                files=files,
                marker=name,
                version=training + (0 if named is None else int(match[3] or 0)),
                reused=named is None,
            )


def _keras(folder: Path, names: Sequence[str]) -> Iterator[Sighting]:
    for name in names:
        if match := re.fullmatch(r"(.+?)(?:\.weights)?\.(?:keras|h5|hdf5)", name, re.DOTALL):
            yield Sighting(step=step_in(match[1]), entry=name, files=stamps(folder, name), marker=name)


def _saved_by_torch(folder: Path, name: str, step: int | None, *, reused: bool = False) -> Sighting:
    return Sighting(step=step, entry=name, files=stamps(folder, name), marker=name, reused=reused)


def _rewritten(folder: Path, name: str, read: Callable[[Path], int | None], otherwise: int | None = None) -> Sighting:
    """A file with its step inside. `otherwise` is for one that is whole and has none."""
    step = _step_inside(read, folder / name, stamps(folder, name).get(name))
    if step is None and zipfile.is_zipfile(folder / name):
        step = otherwise
    return _saved_by_torch(folder, name, step, reused=True)


def _numbered(names: Iterable[str], pattern: str) -> dict[str, int]:
    return {name: int(match[1]) for name in names if (match := re.fullmatch(pattern, name))}


def _epochs_logged(folder: Path) -> int:
    try:
        with (folder / "results.csv").open("rb") as file:
            return sum(line.lstrip()[:1].isdigit() for line in file)
    except OSError:
        return 0


def _ultralytics(folder: Path, names: Sequence[str]) -> Iterator[Sighting]:
    """In a training's folder or in its `weights`. The finished `last.pt` is of the last epoch in `results.csv`."""
    top = "weights/" if "weights" in names else ""
    inside = [top + name for name in names_in(folder / top)] if top else names
    steps = _numbered(inside, rf"{top}epoch{_STEP}\.pt")
    yield from (_saved_by_torch(folder, name, step) for name, step in steps.items())
    if f"{top}last.pt" in inside:
        epochs = _epochs_logged(folder if top else folder.parent)
        final = epochs - 1 if epochs else max(steps.values()) + 1 if steps else None
        yield _rewritten(folder, f"{top}last.pt", formats.ultralytics_epoch, final)
    if f"{top}best.pt" in inside:
        yield dataclasses.replace(_rewritten(folder, f"{top}best.pt", formats.ultralytics_epoch), version=-1)


def _detectron2(folder: Path, names: Sequence[str]) -> Iterator[Sighting]:
    steps = _numbered(names, r"model_([0-9]{7,18})\.pth")
    yield from (_saved_by_torch(folder, name, step) for name, step in steps.items())
    for name, otherwise in (("model_final.pth", max(steps.values()) + 1 if steps else None), ("model_best.pth", None)):
        if name in names:
            yield _rewritten(folder, name, formats.detectron2_iteration, otherwise)


def _mmengine(folder: Path, names: Sequence[str]) -> Iterator[Sighting]:
    """The best one outlives the numbered file that it repeats."""
    for name, step in _numbered(names, rf"(?:best_.*_)?(?:epoch|iter)_{_STEP}\.pth").items():
        yield dataclasses.replace(_saved_by_torch(folder, name, step), version=-name.startswith("best_"))


KNOWN = (
    Layout("TensorFlow", _tensorflow, regular=True, listed=_tensorflow_listed),
    Layout("Hugging Face", _hugging_face, regular=True),
    Layout("Paddle", _paddle),
    Layout("Lightning", _lightning),
    Layout("Keras", _keras),
    Layout("Ultralytics", _ultralytics),
    Layout("detectron2", _detectron2),
    Layout("MMEngine", _mmengine),
)


def from_pattern(pattern: str) -> Layout:
    """Files or folders by a relative path, with `{step}` for the step and `*` for any part of a name."""
    path = PurePosixPath(pattern)
    if pattern.count("{step}") != 1 or path.is_absolute() or ".." in path.parts:
        problem = f"must be a path inside the watched folder, with {{step}} in it once, not {pattern!r:.80}"
        raise SettingError("pattern", problem, "An example is model_{step}.pt.")
    parts = re.split(r"(\{step\}|\*+)", str(path))
    wild = re.sub(r"\*+", "*", "".join("*" if index % 2 else glob.escape(part) for index, part in enumerate(parts)))
    step = rf"(?<![0-9]){_STEP}(?![0-9])"
    exact = "".join(
        re.escape(part) if index % 2 == 0 else step if part == "{step}" else "[^/]*?"
        for index, part in enumerate(parts)
    )

    def find(folder: Path, _: Sequence[str]) -> Iterator[Sighting]:
        for name in glob.iglob(wild, root_dir=folder):
            if match := re.fullmatch(exact, name):
                yield Sighting(step=int(match[1]), entry=name, files=stamps(folder, name), marker=name)

    return Layout(pattern, find)


def recognise(folder: Path) -> Layout | None:
    names = names_in(folder)
    for layout in KNOWN:
        if any(seen.step is not None for seen in layout.find(folder, names)) or layout.listed(folder):
            return layout
    return None


def weights_in(folder: Path) -> Iterator[str]:
    """Every file that looks like a model's weights, whatever its layout."""
    for place, folders, names in itertools.islice(os.walk(folder), _MOST_FOLDERS):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        own = (name for name in sorted(names) if not name.startswith(".") and _WEIGHTS.fullmatch(name))
        yield from (Path(place, name).relative_to(folder).as_posix() for name in own)
