"""A Hugging Face model as the strings that a run keeps: its architecture and its tokenizer.

Only `fetch`, `digest_of` and `load_weights` use the model's name. All else works from the strings, which may come from
a stranger's run, and so can neither fetch nor run anything.
"""

import base64
import contextlib
import copy
import functools
import json
import os
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import nn

from milepost.errors import ConfigError, SettingError, require, some
from milepost.export.pretrained import quietly
from milepost.notices import libraries_muted
from milepost.run.checkpoints import entry_for
from milepost.run.documents import digest
from milepost.storage.files import LocalFiles

Head = Literal["CausalLM", "Seq2SeqLM", "SequenceClassification"]
LANGUAGE: Sequence[Head] = ("CausalLM", "Seq2SeqLM")

_HEADS = {
    "CausalLM": "CAUSAL_LM",
    "Seq2SeqLM": "SEQ_TO_SEQ_CAUSAL_LM",
    "SequenceClassification": "SEQUENCE_CLASSIFICATION",
}
_TOKENIZER_SETTINGS = (
    *(f"{kind}_token" for kind in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")),
    *("chat_template", "model_max_length", "model_input_names"),
)
_WEIGHTS = [f"{file}{end}" for file in ("model.safetensors", "pytorch_model.bin") for end in ("", ".index.json")]
_ADAPTED = r"\.base_layer|\.modules_to_save\.default"
_MOST_BYTES = 2**28
_CHUNK = 2**18
_CHUNKS_AT_ONCE = 8
_SEAM = re.compile(r"\S\n+(?=\S)")
# An attention or expert "implementation" may name a hub repository, whose code transformers would fetch and run.
_LEFT_OUT = re.compile(r"^_|implementation|kernel_config|auto_map|custom_|quantization|transformers_|name_or_path")


@contextlib.contextmanager
def reading(name: str, part: str) -> Iterator[None]:
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:  # The hub's client raises many kinds.
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        if "custom code" in reason:
            reason = "it needs code of its own, which Milepost never runs"
        raise ConfigError(f"the {part} of {name} could not be loaded: {reason}") from error


def fetch(name: str, heads: Sequence[Head] = LANGUAGE) -> dict[str, str]:
    """The settings `architecture`, `tokenizer` and `tokenizer_settings`, from a folder or the hub."""
    if not os.path.isdir(name) and not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise SettingError("model", f"must be a folder or a name on the Hugging Face hub, and {name} is neither")
    transformers = require("transformers", "language")
    with reading(name, "config"):
        given, _ = transformers.PretrainedConfig.get_config_dict(name)
        _check_kind(given, heads)
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if heads[0] in LANGUAGE and _sees_ahead(config):
        problem = (
            f"must be a causal or encoder-decoder model, and {name} is an encoder, which sees what it is to predict"
        )
        raise SettingError("model", problem, "For classes, use `kind: text`.")
    with reading(name, "tokenizer"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    # Without tokenizer files, transformers makes an empty tokenizer of the model's kind.
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise SettingError("model", f"needs a tokenizer.json, and {name} has none")
    kept = {
        "start": tokenizer.bos_token_id,
        "end": tokenizer.eos_token_id,
        "json": tokenizer.backend_tokenizer.to_str(),
    }
    settings = {key: getattr(tokenizer, key, None) for key in _TOKENIZER_SETTINGS}
    if heads[0] not in LANGUAGE:
        settings["pad_token"] = tokenizer.pad_token or tokenizer.eos_token
    with contextlib.suppress(OSError, ValueError), quietly():  # A chat model may end its turn with a token of its own.
        settings["stops"] = transformers.GenerationConfig.from_pretrained(name).eos_token_id
    return {
        "architecture": json.dumps(inert(config.to_dict())),
        "tokenizer": _packed(kept),
        "tokenizer_settings": _packed({key: item for key, item in settings.items() if item is not None}),
    }


def _sees_ahead(config: Any) -> bool:
    masked = require("transformers.models.auto.modeling_auto", "language").MODEL_FOR_MASKED_LM_MAPPING_NAMES
    decodes = any(getattr(config, key, False) for key in ("is_decoder", "is_encoder_decoder", "causal"))
    return config.model_type in masked and not decodes


def _packed(values: dict[str, Any]) -> str:
    return base64.b64encode(zlib.compress(json.dumps(values, ensure_ascii=False).encode())).decode()


@contextlib.contextmanager
def _unpacked(key: str, packed: str | None) -> Iterator[dict[str, Any]]:
    try:
        yield json.loads(zlib.decompressobj().decompress(base64.b64decode(packed), _MOST_BYTES)) if packed else {}
    except ConfigError:
        raise
    except Exception as error:  # The tokenizers library raises plain `Exception`.
        raise SettingError(key, f"is damaged: {error}", "Leave it out, and it comes from `model`.") from error


@functools.lru_cache(maxsize=4)
def tokenizer_of(packed: str, settings: str | None) -> Any:
    """As transformers has it. It is kept outside the task, which is searched for state at each save."""
    vocabulary = Subwords(packed)
    ends = {} if vocabulary.end is None else {"eos_token": vocabulary.tokenizer.id_to_token(vocabulary.end)}
    with _unpacked("tokenizer_settings", settings) as kept:
        own = ends | {key: item for key, item in kept.items() if key in _TOKENIZER_SETTINGS}
        return require("transformers", "language").PreTrainedTokenizerFast(tokenizer_object=vocabulary.tokenizer, **own)


def stops_in(settings: str | None) -> list[int]:
    with _unpacked("tokenizer_settings", settings) as kept:
        return [int(token) for token in np.ravel(kept.get("stops", []))]


def digest_of(name: str) -> str:
    """Of the files that hold the weights."""
    found = functools.partial(require("transformers", "language").utils.cached_file, name)
    with reading(name, "weights"):
        for file in _WEIGHTS:
            try:
                path = found(file)
            except OSError:
                continue
            parts = set(json.loads(Path(path).read_bytes())["weight_map"].values()) if file.endswith("json") else [file]
            paths = map(Path, map(found, sorted(parts)))
            return digest([entry_for(LocalFiles(str(part.parent)).chunks(part.name)) for part in paths])
    raise ConfigError(f"the weights of {name} could not be loaded: it has no {_WEIGHTS[0]} that can be fetched")


def _check_kind(values: dict[str, Any], heads: Sequence[Head]) -> None:
    tables = require("transformers.models.auto.modeling_auto", "language")
    kind = values.get("model_type")
    if not any(kind in getattr(tables, f"MODEL_FOR_{_HEADS[head]}_MAPPING_NAMES") for head in heads):
        problem = f"its type is {kind!r}" if kind else "it has no config.json with a model_type"
        wanted = "a causal or encoder-decoder language model" if heads[0] in LANGUAGE else "an encoder of text"
        raise SettingError("model", f"must be {wanted} that transformers has the code for, and {problem}")


def _refuse_part(part: dict[str, Any]) -> None:
    raise SettingError("model", f"must be a model of text alone, and this one has a part {part['model_type']!r}")


def inert(values: dict[str, Any], check: Callable[[dict[str, Any]], None] = _refuse_part) -> dict[str, Any]:
    """`check` sees each part that has a type of its own. It may be any model, and some fetch others by name."""
    kept = {key: item for key, item in values.items() if not _LEFT_OUT.search(str(key))}
    for part in (item for item in kept.values() if isinstance(item, dict) and item.get("model_type")):
        check(part)
    return {key: inert(item, check) if isinstance(item, dict) else item for key, item in kept.items()}


def config_of(architecture: str, heads: Sequence[Head] = LANGUAGE, **changes: Any) -> Any:
    try:
        values = inert(dict(json.loads(architecture)))
    except (TypeError, json.JSONDecodeError) as error:
        raise SettingError("architecture", f"must be a model's config as JSON: {error}") from None
    _check_kind(values, heads)
    with reading("the model", "architecture"):
        return require("transformers", "language").AutoConfig.for_model(**values | changes)


def _models(head: Head) -> Any:
    return getattr(require("transformers", "language"), f"AutoModelFor{head}")


def build(architecture: str, head: Head = "CausalLM", dtype: torch.dtype = torch.float32, **changes: Any) -> nn.Module:
    """With random weights, in `dtype` whatever the published ones have."""
    config = config_of(architecture, [head], **changes)
    with libraries_muted():
        model: nn.Module = _models(head).from_config(config, trust_remote_code=False, dtype=dtype)
    return model


def output_layer(model: nn.Module) -> tuple[str, nn.Linear]:
    return [(name, layer) for name, layer in model.named_modules() if isinstance(layer, nn.Linear)][-1]


@torch.no_grad()
def load_weights(model: Any, name: str, head: Head = "CausalLM") -> None:
    """Into a model that may have LoRA's layers. A classifier keeps its own output layer, and the head that it lacks."""
    own = {re.sub(_ADAPTED, "", key): item for key, item in model.state_dict().items()}
    with reading(name, "weights"), quietly():
        published, report = _models(head).from_pretrained(
            name,
            config=copy.deepcopy(model.config),
            trust_remote_code=False,
            weights_only=True,
            output_loading_info=True,
            ignore_mismatched_sizes=head not in LANGUAGE,
        )
        absent, new = {*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])}, set[str]()
        if head not in LANGUAGE:
            new = {key for key in absent if not key.startswith(f"{published.base_model_prefix}.") or ".pooler." in key}
            new |= {f"{output_layer(published)[0]}.{part}" for part in ("weight", "bias")}
        if absent - new:
            raise ConfigError(f"the weights of {name} lack {some(sorted(absent - new))}")
        for key, tensor in published.state_dict().items():
            if key not in new:
                own[key].copy_(tensor)


class Subwords:
    """The tokenizer that `fetch` packed."""

    def __init__(self, packed: str) -> None:
        with _unpacked("tokenizer", packed) as kept:
            self.tokenizer = require("tokenizers", "language").Tokenizer.from_str(kept["json"])
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()
        vocabulary = self.tokenizer.get_vocab()
        self.labels = [f"the {len(vocabulary)} tokens {digest(vocabulary)[:12]}"]
        """One stands for all, which is enough to refuse a checkpoint of another vocabulary."""
        self.writable = range(max(vocabulary.values()) + 1)
        self.end: int | None = kept["end"]
        starts = (kept["start"], self.end, *self.encode("\n")[-1:], 0)
        self.start = int(next(token for token in starts if token is not None))

    def encode(self, text: str) -> np.ndarray[Any, Any]:
        """In chunks of whole lines, because the library needs over a hundred bytes for each token that it holds."""
        edges = [0]
        while seam := _SEAM.search(text, edges[-1] + _CHUNK):
            edges.append(seam.end())
        spans = list(zip(edges, [*edges[1:], len(text)], strict=True))
        parts = []
        for at in range(0, len(spans), _CHUNKS_AT_ONCE):
            chunks = [text[start:stop] for start, stop in spans[at : at + _CHUNKS_AT_ONCE]]
            encoded = self.tokenizer.encode_batch(chunks, add_special_tokens=False)
            parts += [np.array(item.ids, np.int32) for item in encoded]
        return np.concatenate(parts)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(tokens)))
