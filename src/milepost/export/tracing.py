"""From a `Serving` to a `torch.export` program, and the calls that every file made from it must reproduce."""

import contextlib
import io
import traceback
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from milepost.errors import ExportError, MilepostError
from milepost.notices import libraries_muted
from milepost.spec.serving import BATCH, Feed, Serving

_LIBRARIES = {"torch", "onnx", "onnxscript", "onnx_ir", "onnxruntime", "sympy", "contextlib.py"}
_WAY_OUT = "Rewrite it without that, or choose what is exported in the task's serving(model, batch)."


def trace(serving: Serving) -> torch.export.ExportedProgram:
    feed = serving.feeds()[0]
    axes = serving.free_axes(feed)
    # An axis of size 1 is taken for a constant. Zeros, so that no example can be folded into the graph.
    example = _resized(feed, axes, {label: max(size, 2) for label, size in _sizes(feed, axes).items()})
    inputs = tuple(torch.zeros(tensor.shape, dtype=tensor.dtype) for tensor in example.values())
    free: Any = torch.export.ShapesCollection()
    for name, tensor in zip(example, inputs, strict=True):
        free[tensor] = dict.fromkeys(axes[name], torch.export.Dim.DYNAMIC)
    with explained(f"{type(serving.module).__name__} cannot be traced"):
        program = torch.export.export(serving.graph(), inputs, dynamic_shapes=free, strict=False)
    program._example_inputs = None  # The setter of torch 2.6 refuses None.
    return program


def trial_feeds(serving: Serving) -> list[Feed]:
    """The examples, and the first of them again with every free axis at other sizes."""
    feeds = serving.feeds()
    axes = serving.free_axes(feeds[0])
    sizes = _sizes(feeds[0], axes)
    narrower = {name: max(size * 3 // 4, 1) for name, size in sizes.items()}
    changes = [{BATCH: 1}] * (sizes.get(BATCH, 1) > 1) + [narrower | {BATCH: sizes.get(BATCH, 1) + 2}]
    return feeds + [_resized(feeds[0], axes, change) for change in changes]


def varying_axes(serving: Serving, others: Sequence[Feed]) -> dict[str, dict[int, str]]:
    """Those that are not free, and have another size in some of the `others`. Axes that move as one get one name."""
    feed, labels, found = serving.feeds()[0], dict[tuple[int, ...], str](), dict[str, dict[int, str]]()
    for name, free in serving.free_axes(feed).items():
        shapes = [each[name].shape for each in (feed, *others) if name in each]
        for axis, sizes in enumerate(zip(*shapes, strict=False)):
            if len(set(sizes)) > 1 and axis not in free:
                found.setdefault(name, {})[axis] = labels.setdefault(sizes, f"length_{len(labels)}".removesuffix("_0"))
    return found


def one_example(serving: Serving) -> Feed:
    feed = serving.feeds()[0]
    return _resized(feed, serving.free_axes(feed), {BATCH: 1})


def _sizes(feed: Feed, axes: Mapping[str, Mapping[int, str]]) -> dict[str, int]:
    return {label: feed[name].shape[axis] for name in feed for axis, label in axes[name].items()}


def _resized(feed: Feed, axes: Mapping[str, Mapping[int, str]], sizes: Mapping[str, int]) -> Feed:
    changed = dict(feed)
    for name in feed:
        for axis, label in axes[name].items():
            if label in sizes:
                changed[name] = changed[name].index_select(axis, torch.arange(sizes[label]) % feed[name].shape[axis])
    return changed


@contextlib.contextmanager
def explained(what: str) -> Iterator[None]:
    """Keep the exporters' chatter to themselves, and reduce their pages of error to the operation and its place."""
    with libraries_muted(), contextlib.redirect_stderr(io.StringIO()):  # A failed trace prints its whole graph.
        try:
            yield
        except MilepostError:
            raise
        except Exception as error:
            raise ExportError(f"{what}{_reason(error)}") from error


def _reason(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    lines = [line.strip(" -") for line in str(error).strip().splitlines()] or [type(error).__name__]
    problem = " ".join(lines[:2] if lines[0].endswith((":", "!")) else lines[:1])[:400].rstrip(".")
    if "data-dependent" in problem:
        problem = "the code branches on a tensor's values, or takes a number from them"
    elif "specialized it to be a constant" in str(error):
        problem = "the code fixes the size of the batch or of another free axis, as len(x) and int(x.shape[0]) do"
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        path = Path(frame.filename)
        ours = path.is_relative_to(Path(__file__).parent.parent)
        if frame.line and not ours and path.suffix == ".py" and _LIBRARIES.isdisjoint(path.parts):
            return f" at `{frame.line}` ({path.name}, line {frame.lineno}): {problem}. {_WAY_OUT}"
    return f": {problem}. {_WAY_OUT}"
