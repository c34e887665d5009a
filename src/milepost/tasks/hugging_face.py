"""A Hugging Face causal model as two strings that a run keeps: its architecture and its tokenizer.

Only `fetch` and `load_weights` use the model's name. All else works from the strings, which may come from a stranger's
run, and so can neither fetch nor run anything.
"""

import base64
import contextlib
import json
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from milepost.errors import ConfigError, SettingError, require, some
from milepost.run.documents import digest

_MOST_TOKENIZER_BYTES = 2**28
_CHUNK = 2**18
_CHUNKS_AT_ONCE = 8
_SEAM = re.compile(r"\S\n+(?=\S)")
# An attention or expert "implementation" may name a hub repository, whose code transformers would fetch and run.
_LEFT_OUT = re.compile(r"^_|implementation|kernel_config|auto_map|custom_|quantization|transformers_|name_or_path")


@contextlib.contextmanager
def _reading(name: str, part: str) -> Iterator[None]:
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:  # The hub's client raises many kinds.
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        if "custom code" in reason:
            reason = "it needs code of its own, which Milepost never runs"
        raise ConfigError(f"the {part} of {name} could not be loaded: {reason}") from error


def fetch(name: str) -> dict[str, str]:
    """The settings `architecture` and `tokenizer`, from a folder or the hub."""
    if not os.path.isdir(name) and not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise SettingError("model", f"must be a folder or a name on the Hugging Face hub, and {name} is neither")
    transformers = require("transformers", "language")
    with _reading(name, "config"):
        given, _ = transformers.PretrainedConfig.get_config_dict(name)
        _check_kind(given)
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    with _reading(name, "tokenizer"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    # Without tokenizer files, transformers makes an empty tokenizer of the model's kind.
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise SettingError("model", f"needs a tokenizer.json, and {name} has none")
    kept = {
        "start": tokenizer.bos_token_id,
        "end": tokenizer.eos_token_id,
        "json": tokenizer.backend_tokenizer.to_str(),
    }
    return {
        "architecture": json.dumps(_inert(config.to_dict())),
        "tokenizer": base64.b64encode(zlib.compress(json.dumps(kept, ensure_ascii=False).encode())).decode(),
    }


def _check_kind(values: dict[str, Any]) -> None:
    kinds = require("transformers.models.auto.modeling_auto", "language").MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    if (kind := values.get("model_type")) not in kinds:
        problem = f"its type is {kind!r}" if kind else "it has no config.json with a model_type"
        raise SettingError(
            "model", f"must be a causal language model that transformers has the code for, and {problem}"
        )


def _inert(value: Any, depth: int = 0) -> Any:
    if not isinstance(value, dict):
        return value
    # Such a part may be any model at all, and some fetch a backbone by name as they are built.
    if depth and value.get("model_type"):
        raise SettingError("model", f"must be a model of text alone, and this one has a part {value['model_type']!r}")
    return {key: _inert(item, depth + 1) for key, item in value.items() if not _LEFT_OUT.search(str(key))}


def config_of(architecture: str) -> Any:
    try:
        values = _inert(dict(json.loads(architecture)))
    except (TypeError, json.JSONDecodeError) as error:
        raise SettingError("architecture", f"must be a model's config as JSON: {error}") from None
    _check_kind(values)
    with _reading("the model", "architecture"):
        return require("transformers", "language").AutoConfig.for_model(**values)


def build(architecture: str) -> nn.Module:
    """With random weights, in single precision whatever the published ones have."""
    models = require("transformers", "language").AutoModelForCausalLM
    model: nn.Module = models.from_config(config_of(architecture), trust_remote_code=False, dtype=torch.float32)
    return model


def load_weights(model: nn.Module, name: str) -> None:
    models = require("transformers", "language").AutoModelForCausalLM
    with _reading(name, "weights"):
        published, report = models.from_pretrained(
            name, config=model.config, trust_remote_code=False, weights_only=True, output_loading_info=True
        )
        if report["missing_keys"]:
            raise ConfigError(f"the weights of {name} lack {some(sorted(report['missing_keys']))}")
        model.load_state_dict(published.state_dict())


class Subwords:
    """The tokenizer that `fetch` packed."""

    def __init__(self, packed: str) -> None:
        tokenizers = require("tokenizers", "language")
        try:
            kept = json.loads(zlib.decompressobj().decompress(base64.b64decode(packed), _MOST_TOKENIZER_BYTES))
            self._tokenizer = tokenizers.Tokenizer.from_str(kept["json"])
        except Exception as error:  # The library raises plain `Exception`.
            raise SettingError(
                "tokenizer", f"is damaged: {error}", "Leave it out, and it comes from `model`."
            ) from error
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        vocabulary = self._tokenizer.get_vocab()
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
            encoded = self._tokenizer.encode_batch(chunks, add_special_tokens=False)
            parts += [np.array(item.ids, np.int32) for item in encoded]
        return np.concatenate(parts)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(tokens)))
