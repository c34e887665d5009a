"""The folders that `from_pretrained` opens. Each is opened so, and run against the model, before it counts."""

import contextlib
import dataclasses
import sys
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from torch import nn

from milepost.errors import ConfigError, ExportError, MilepostError, explain, require, some
from milepost.notices import libraries_muted, warn
from milepost.run.exports import ADAPTER_FOLDER, PRETRAINED
from milepost.spec.serving import Serving
from milepost.spec.task import Task, overrides
from milepost.state import probe

_LOCALLY = {"local_files_only": True, "trust_remote_code": False}
"""A run may be a stranger's, and must not make its reader fetch or run what it names."""


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Without transformers' progress bars and reports."""
    bars = require("transformers", "language").utils.logging
    shown = bars.is_progress_bar_enabled()
    bars.disable_progress_bar()
    try:
        with libraries_muted():
            yield
    finally:
        if shown:
            bars.enable_progress_bar()


def _is_a(model: nn.Module, library: str, kind: str) -> bool:
    return library in sys.modules and isinstance(model, getattr(sys.modules[library], kind))


def check_model(model: nn.Module, formats: Sequence[str]) -> None:
    adapted, name = _is_a(model, "peft", "PeftModel"), type(model).__name__
    if "peft" in formats and not adapted:
        raise ConfigError(f"the peft format needs a PeftModel, as `lora` makes, and the model is a {name}")
    if "hf" in formats and not (adapted or _is_a(model, "transformers", "PreTrainedModel")):
        raise ConfigError(f"the hf format needs a transformers or peft model, and the model is a {name}")


def call_of(task: Task, model: nn.Module, batch: Any) -> Serving:
    """The loss's call comes first, since predicting may be a whole generation."""
    found = None if overrides(task, "serving") else Serving.of(model, lambda: task.loss(model, batch))
    return found or task.serving(model, batch)


def write(task: Task, call: Serving, formats: Sequence[str], folder: Path, tolerance: float | None) -> dict[str, Any]:
    """Returns the entries of `files` in `metadata.json`. For `hf`, an adapter is merged into the model itself."""
    model: Any = call.module
    check_model(model, formats)
    tokenizer, adapted, files = _tokenizer(task, model), _is_a(model, "peft", "PeftModel"), {}
    for form in sorted(formats, reverse=True):
        if form == "hf" and adapted:
            model.float()  # Merged in half precision, much of an adapter would be rounded away.
        expected = call.graph()(*call.feeds()[0].values())
        allowed = probe.loosest(model) if tolerance is None else tolerance
        # With an adapter beside them, from_pretrained would add it to the merged weights a second time.
        place = folder / ADAPTER_FOLDER if form == "peft" and "hf" in formats else folder
        before = set(folder.rglob("*"))
        with _failing_as(f"the {form} files could not be written and opened again"):
            opened, base = (_adapter if form == "peft" else _merged)(model, place)
            if tokenizer is not None:
                tokenizer.save_pretrained(place)
            reopened = dataclasses.replace(call, module=opened.eval())
            gap = reopened.gap(call.feeds()[0], expected, exact=True)
        if not gap <= allowed:
            suspect = "an adapted layer that is tied to another" if adapted else "state outside state_dict"
            cause = f"Its base is no longer what {base} holds" if base else f"Look for {suspect}"
            raise ExportError(
                f"the {form} files are not the model that was trained, and are not published: on the probe they differ "
                f"by {gap:.3g}, and the tolerance is {allowed:g}. {cause}, or raise the tolerance."
            )
        library, written = "peft" if form == "peft" else "transformers", set(folder.rglob("*")) - before
        files[(place / PRETRAINED[form]).relative_to(folder).as_posix()] = {
            "format": form,
            "precision": "float",
            "parts": sorted(path.relative_to(folder).as_posix() for path in written if path.is_file()),
            "check": {"difference": gap, "tolerance": allowed, "runtime": f"{library} {metadata.version(library)}"},
        }
    return files


@contextlib.contextmanager
def _failing_as(what: str) -> Iterator[None]:
    with quietly():
        try:
            yield
        except MilepostError:
            raise
        except Exception as error:  # The libraries raise many kinds.
            raise ExportError(f"{what}: {explain(error).splitlines()[0]}") from error


def _merged(model: Any, place: Path) -> tuple[nn.Module, None]:
    whole = model.merge_and_unload() if _is_a(model, "peft", "PeftModel") else model
    whole.save_pretrained(place)
    return _opened_like(whole, place), None


def _opened_like(model: Any, place: Path | str) -> nn.Module:
    opened, report = type(model).from_pretrained(place, dtype=model.dtype, output_loading_info=True, **_LOCALLY)
    if report["missing_keys"]:
        raise ExportError(f"from_pretrained finds no {some(sorted(report['missing_keys']))} in the files")
    return opened  # type: ignore[no-any-return]


def _adapter(model: Any, place: Path) -> tuple[nn.Module, str]:
    """It is opened on the published base, which is all that its user will have."""
    model.save_pretrained(place, selected_adapters=[model.active_adapter], save_embedding_layers=False)
    for file in place.glob(f"{model.active_adapter}/*"):  # Where peft puts an adapter of another name than `default`.
        file.rename(place / file.name)
    (place / "README.md").unlink(missing_ok=True)  # An empty model card.
    own, name = model.get_base_model(), model.active_peft_config.base_model_name_or_path
    try:
        base = type(own).from_pretrained(name or "", config=own.config, dtype=own.dtype, **_LOCALLY)
    except (OSError, ValueError) as error:
        where = f"{name} is neither a folder here nor in the hub's cache" if name else "the model was loaded from none"
        raise ExportError(f"an adapter needs its published base, and {where}. The hf format needs none.") from error
    return sys.modules["peft"].PeftModel.from_pretrained(base, place), name


def _tokenizer(task: Task, model: Any) -> Any:
    if (given := task.export_tokenizer()) is not None:
        return given
    if name := model.config.name_or_path:
        with quietly(), contextlib.suppress(OSError, ValueError):
            found = require("transformers", "language").AutoTokenizer.from_pretrained(name, **_LOCALLY)
            if len(found) > len(found.all_special_ids):  # Without files, transformers makes an empty one.
                return found
    if model.main_input_name == "input_ids":
        warn("the export has no tokenizer, since the model's own folder has none. A task's export_tokenizer gives one.")
    return None
