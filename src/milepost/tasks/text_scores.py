"""Scores of generated answers against one or more references, each from 0 to 1."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torchmetrics.functional.text import rouge_score

from milepost.errors import require
from milepost.spec.per_example import Mean, Resampled
from milepost.tasks.resampling import resamples

Truth = Sequence[Mapping[str, Any]]
"""Each example's `prompt` and `references`."""

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = rf"(?V1)[{_UNSPACED}]\p{{M}}*|[[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED}]]+"
"""In a script without spaces, each character counts as one."""
_SAMPLES, _MOST_CHARACTERS = 5, 400
"""Every result holds them, and every reader of a run holds all results."""


def _exact_match(answer: str, references: Sequence[str]) -> float:
    return float(answer in map(str.strip, references))


def _rouge_l(answer: str, references: Sequence[str]) -> float:
    def words(text: str) -> str:
        """The library's own rule would drop every letter outside ASCII."""
        return " ".join(require("regex", "language").findall(_WORD, text.lower()))

    return float(rouge_score(answer, references, normalizer=words, rouge_keys="rougeL")["rougeL_fmeasure"])


_MEANS = {"exact_match": _exact_match, "rouge_l": _rouge_l}


class TextScores:
    def __init__(self, names: Sequence[str]) -> None:
        self.names = list(names)
        kinds = {name: kind for name, kind in (("bleu", "BLEU"), ("chrf", "CHRF")) if name in names}
        self._corpus = {name: getattr(require("sacrebleu", "language"), kind)() for name, kind in kinds.items()}
        self.reset()

    def reset(self) -> None:
        self._examples: list[dict[str, Any]] = []
        self._counts: dict[str, list[Any]] = {name: [] for name in self.names}
        """For a mean, each example's score. For a score of the corpus, its counts of n-grams, which add up."""

    def update(self, predictions: Mapping[str, Any], truth: Truth) -> None:
        for answer, own in zip(predictions["answer"], truth, strict=True):
            self._examples.append({**own, "answer": answer})
            for name, counts in self._counts.items():
                if name in _MEANS:
                    counts.append(_MEANS[name](answer, own["references"]))
                else:
                    counts += self._corpus[name]._extract_corpus_statistics([answer], [*zip(own["references"])])

    def per_example(self, predictions: Mapping[str, Any], truth: Truth) -> dict[str, Mean]:
        pairs = list(zip(predictions["answer"], (own["references"] for own in truth), strict=True))
        means = {name: [_MEANS[name](*pair) for pair in pairs] for name in self.names if name in _MEANS}
        return {name: Mean(torch.tensor(values), bounded=True) for name, values in means.items()}

    def _of_corpus(self, name: str, counts: Any) -> float:
        return min(float(self._corpus[name]._compute_score_from_stats(counts.tolist()).score) / 100, 1.0)

    def compute(self) -> dict[str, float]:
        return {
            name: float(np.mean(counts)) if name in _MEANS else self._of_corpus(name, np.sum(counts, 0))
            for name, counts in self._counts.items()
        }

    def resampled(self) -> Resampled | None:
        if not self._corpus:
            return None
        count, draws = len(self._examples), {}
        for name in self._corpus:
            sums = np.concatenate([block @ np.array(self._counts[name]) for block in resamples(count, count)])
            draws[name] = np.array([self._of_corpus(name, row) for row in sums])
        right = np.array([_exact_match(own["answer"], own["references"]) for own in self._examples])
        marks = np.array([zlib.crc32(own["prompt"].encode()) % 2**15 for own in self._examples])
        return Resampled(draws=draws, right=right, truth=marks, ids=range(count))

    def result_details(self) -> dict[str, Any]:
        chosen = self._examples[:: -(-len(self._examples) // _SAMPLES) or 1]
        texts = (
            {"prompt": own["prompt"], "answer": own["answer"], "reference": own["references"][0]} for own in chosen
        )
        return {"answers": [{key: _short(text) for key, text in own.items()} for own in texts]}


def _short(text: str) -> str:
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}…"
