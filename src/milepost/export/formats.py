"""The files that are served without Milepost. Each is run in its own runtime, against the model, before it counts."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from torch import nn

from milepost.errors import ExportError, explain, require, some
from milepost.export import int8, onnx_files, pretrained, pt2_files, tracing
from milepost.notices import warn
from milepost.run.checkpoints import Checkpoint
from milepost.run.exports import FORMATS, PRETRAINED, formats_of, metadata_of
from milepost.runtime import randomness
from milepost.spec.serving import Feed, Runtime, Serving, replaced
from milepost.spec.task import Task
from milepost.state import preserve
from milepost.state.proof import CheckpointLoader, Proof

_RUNTIMES: Mapping[str, Callable[[Path], Runtime]] = {"onnx": onnx_files.runtime, "pt2": pt2_files.runtime}


@dataclass(frozen=True, kw_only=True)
class Request:
    formats: Sequence[str]
    tolerance: float | None = None
    calibration: Callable[[], Iterable[Any]] | None = None
    """Training batches. With them, the ONNX file is quantised."""

    def is_met_by(self, export: Checkpoint, source: Checkpoint) -> bool:
        same = (export.step, export.fingerprint) == (source.step, source.fingerprints[source.resolve()])
        files = metadata_of(export).get("files", {})
        rounded = not self.calibration or files.get(FORMATS["onnx"], {}).get("precision") == "int8"
        return same and not export.staged and rounded and set(self.formats) <= set(formats_of(export))


def check_installed(formats: Iterable[str]) -> None:
    for module in ("onnx", "onnxscript", "onnxruntime") if "onnx" in formats else ():
        require(module, "export")


@contextlib.contextmanager
def as_trained(loader: CheckpointLoader, proof: Proof) -> Iterator[None]:
    """The task as it was at the checkpoint, with no gradients, and no effect on the caller's random numbers."""
    with torch.no_grad(), loader.bound(), randomness.borrowed(0), preserve.task_state(loader.task, proof.task_state):
        yield


def write_formats(
    loader: CheckpointLoader, proof: Proof, batch: Any, request: Request, folder: Path, others: Sequence[Any] = ()
) -> dict[str, Any]:
    """Write and check each file. Returns what `metadata.json` says of them. The loader's model is used up."""
    with as_trained(loader, proof):
        task, model = loader.task, loader.model.cpu().eval()
        traced = dataclasses.replace(request, formats=[form for form in request.formats if form in FORMATS])
        facts = _write_traced(task, model, batch, traced, folder, others) if traced.formats else {}
        if rest := [form for form in request.formats if form in PRETRAINED]:
            files = pretrained.write(task, pretrained.call_of(task, model, batch), rest, folder, request.tolerance)
            facts["files"] = facts.get("files", {}) | files
        return facts


def _write_traced(
    task: Task, model: nn.Module, batch: Any, request: Request, folder: Path, others: Sequence[Any]
) -> dict[str, Any]:
    """An axis along which the `others` differ from `batch` is left free, if the model allows that."""
    write, serving = functools.partial(_write, task, model, request, folder), task.serving(model, batch)
    feeds, more = tracing.trial_feeds(serving), [feed for item in others for feed in task.serving(model, item).feeds()]
    if varying := tracing.varying_axes(serving, more):
        axes = {name: {**serving.axes.get(name, {}), **varying.get(name, {})} for name in feeds[0]}
        try:
            return write(dataclasses.replace(serving, axes=axes), feeds + more)
        except ExportError as error:
            fixed = [f"axis {at} of {name} at {feeds[0][name].shape[at]}" for name in varying for at in varying[name]]
            warn(f"the export fixes {some(fixed)}, although the batches vary along it. With it free, {error}")
    return write(serving, feeds)


def _write(
    task: Task, model: nn.Module, request: Request, folder: Path, serving: Serving, feeds: Sequence[Feed]
) -> dict[str, Any]:
    names = serving.output_names()
    axes, program = serving.free_axes(feeds[0]), tracing.trace(serving)
    files: dict[str, Any] = {}
    for form in sorted(request.formats, reverse=True):  # Converting to ONNX alters the program.
        path, rounds = folder / FORMATS[form], form == "onnx" and bool(serving.int8 or request.calibration)
        if form == "pt2":
            pt2_files.write(program, path)
        else:
            onnx_files.write(program, path, axes, names)
            if serving.int8:
                int8.store_rounded_weights(path)
            elif request.calibration:
                batches = request.calibration()
                int8.calibrate(path, (feed for item in batches for feed in task.serving(model, item).feeds()))
        check, outputs = _checked(serving, feeds, path, request.tolerance, exact=not (rounds or serving.int8))
        library = "onnxruntime" if form == "onnx" else "torch"
        files[path.name] = {
            "format": form,
            "precision": "int8" if rounds else "float",
            **({"calibrated": True} if rounds and not serving.int8 else {}),
            "check": {**check, "runtime": f"{library} {metadata.version(library)}"},
        }
    inputs = [_described(name, [feed[name] for feed in feeds], axes[name]) for name in feeds[0]]
    batch_sizes = [_batch_size(feed, axes) for feed in feeds]
    described = [
        _described(name, each, _free_in(each, batch_sizes))
        for name, each in zip(names, zip(*outputs, strict=True), strict=True)
    ]
    return {**serving.facts, "inputs": inputs, "outputs": described, "files": files}


def _checked(
    serving: Serving, feeds: Sequence[Feed], path: Path, tolerance: float | None, *, exact: bool
) -> tuple[dict[str, Any], list[Sequence[torch.Tensor]]]:
    runtime = open_runtime(path)
    outputs = [runtime(feed) for feed in feeds]
    gap = max(serving.gap(feed, found, exact) for feed, found in zip(feeds, outputs, strict=True))
    allowed = serving.tolerances[not exact] if tolerance is None else tolerance
    if not gap <= allowed:
        raise ExportError(
            f"{path.name} is not the model that was trained, and is not published: on the probe it differs by "
            f"{gap:.3g}, and the tolerance is {allowed:g}. "
            + ("Look for randomness or Python state in test mode" if exact else "Try quantisation-aware training")
            + ", or raise the tolerance."
        )
    return {"difference": gap, "tolerance": allowed}, outputs


def _batch_size(feed: Feed, axes: Mapping[str, Mapping[int, str]]) -> int | None:
    return next((feed[name].shape[at] for name in feed for at, label in axes[name].items() if label == "batch"), None)


def _free_in(tensors: Sequence[torch.Tensor], batch_sizes: Sequence[int | None]) -> dict[int, str]:
    """An output's free axes are those that were seen to vary."""
    by_axis = enumerate(zip(*(tensor.shape for tensor in tensors), strict=False))
    return {at: "batch" if list(sizes) == batch_sizes else "any" for at, sizes in by_axis if len(set(sizes)) > 1}


def _described(name: str, tensors: Sequence[torch.Tensor], free: Mapping[int, str]) -> dict[str, Any]:
    shape = [free.get(axis, size) for axis, size in enumerate(tensors[0].shape)]
    return {"name": name, "dtype": str(tensors[0].dtype).removeprefix("torch."), "shape": shape}


def open_runtime(path: Path) -> Runtime:
    runtime = _RUNTIMES[path.suffix[1:]](path)

    def run(feed: Feed) -> Sequence[torch.Tensor]:
        try:
            return runtime(feed)
        except Exception as error:  # Neither runtime's errors have a base class of their own.
            shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in feed.items())
            raise ExportError(f"{path.name} fails on {shapes}: {explain(error).splitlines()[0]}") from error

    return run


def one_call(loader: CheckpointLoader, proof: Proof, batch: Any, file: Path) -> Callable[[], object]:
    """The file's runtime, on the first example of `batch`."""
    with as_trained(loader, proof):
        return functools.partial(open_runtime(file), tracing.one_example(loader.task.serving(loader.model, batch)))


@contextlib.contextmanager
def standing_in(task: Task, model: nn.Module, batch: Any, file: Path) -> Iterator[None]:
    """For the block, the exported file answers in its module's place, and no layer of that module may run."""
    serving, runtime, calls = task.serving(model, batch), open_runtime(file), 0

    def counted(feed: Feed) -> Sequence[torch.Tensor]:
        nonlocal calls
        calls += 1
        return runtime(feed)

    def refuse(*_: Any) -> None:
        raise ExportError("the task's evaluation runs layers of the model directly, and so would not score the file")

    with contextlib.ExitStack() as stack:
        stack.enter_context(replaced(serving.module, **serving.stand_ins(counted)))
        for layer in list(serving.module.modules())[1:]:
            stack.enter_context(layer.register_forward_pre_hook(refuse))
        yield
    if not calls:
        raise ExportError("the task's evaluation never calls the module that was exported, and so cannot score it")
