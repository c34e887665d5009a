"""Records as tokens, the loss of their answers alone, and the answers that a model writes."""

import collections
import contextlib
import datetime
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from milepost.datasets.records import Message, Record
from milepost.datasets.text import PADDING
from milepost.datasets.tokenized import Array, Ragged, Tokenized, taken
from milepost.errors import ConfigError
from milepost.notices import libraries_muted, warn
from milepost.runtime.distributed import sharding

_MOST_TOKENS = 2048
"""In one pass of an evaluation, where a prompt may bring dozens of references."""
_OTHER_ANSWER = "\x07"
_TODAY = datetime.date(2024, 7, 26)
"""Some templates write the date, which would make each day's data other data."""


class Answers(Tokenized):
    """An example is one or more rows of tokens, with the token that follows each as its target, or else padding."""

    def __init__(self, rows: Mapping[str, Ragged], groups: Sequence[Sequence[int]] | None, **more: Any) -> None:
        """Without `groups`, each row is an example. `more` has columns with an entry for each example."""
        super().__init__({**rows, "groups": groups, **more})
        self._rows, self._groups, self._more = rows, groups, more
        self._widths = np.sum([column.lengths for name, column in rows.items() if name != "targets"], 0)
        self.lengths = self._widths if groups is None else np.array([self._widths[own].max() for own in groups])

    def take_batch(self, rows: Array) -> dict[str, Any]:
        groups = [[row] if self._groups is None else self._groups[row] for row in rows]
        own: Array = np.concatenate(groups)
        owners = np.repeat(np.arange(len(rows)), list(map(len, groups)))
        pieces: list[list[int]] = [[*range(len(own))]]
        if self._groups is not None:
            pieces = [[]]
            for at in np.argsort(self._widths[own], kind="stable"):
                if pieces[-1] and (len(pieces[-1]) + 1) * self._widths[own[at]] > _MOST_TOKENS:
                    pieces.append([])
                pieces[-1].append(at)
        made = [self._piece(own[piece], owners[piece]) for piece in pieces]
        counts = torch.cat([piece["owners"] for piece in made]).bincount(minlength=len(rows))
        return {"pieces": made, "tokens": counts} | {name: taken(item, rows) for name, item in self._more.items()}

    def _piece(self, rows: Array, owners: Array) -> dict[str, torch.Tensor]:
        """The targets' places are found here, since finding them on an accelerator would make the host wait."""
        piece = {name: column.padded(rows) for name, column in self._rows.items()}
        targets = piece["targets"].flatten()
        places = (targets != PADDING).nonzero()[:, 0]
        lines = places // piece["targets"].shape[1]
        return piece | {"targets": targets[places], "places": places, "owners": torch.from_numpy(owners)[lines]}


@dataclass(frozen=True, kw_only=True)
class Encoder:
    """Turns records into tokens for one model."""

    name: str
    tokenizer: Any
    chat: bool
    """Whether a plain prompt becomes a user's message."""
    start: int
    pairs: bool
    """Whether the model has an encoder, which reads the prompt."""
    context: int
    room: int
    """For a prompt that the model is to answer."""

    def examples(self, path: str, records: Sequence[Record], *, training: bool, prompts: bool) -> Answers:
        """For evaluation, an example is a prompt with all its references."""
        with libraries_muted():
            rows = [self._row(record) for record in records]
        long = [at for at, row in enumerate(rows) if max(map(len, row.values())) > self.context]
        rows = [{name: self._cut(name, tokens) for name, tokens in row.items()} for row in rows]
        kept = [at for at, row in enumerate(rows) if max(row["targets"], default=PADDING) != PADDING]
        if not kept:
            raise ConfigError(f"no answer in {path} begins within task.context, {self.context} tokens. Raise it.")
        if long:
            lost = f" Nothing is left of {len(rows) - len(kept):,} of their answers." * (len(kept) < len(rows))
            warn(
                f"{len(long):,} of the {len(rows):,} records of {path} are cut to task.context, {self.context} tokens "
                f"(the first: {records[long[0]].place}).{lost}"
            )
        columns = {name: Ragged(rows[at][name] for at in (kept if training else range(len(rows)))) for name in rows[0]}
        if training:
            return Answers(columns, None)
        groups = collections.defaultdict(list)
        for at, record in enumerate(records):
            groups[record.key if record.prompt else at].append(at)
        if not prompts:
            return Answers(columns, list(groups.values()))
        firsts = [records[own[0]] for own in groups.values()]
        truth = [
            {"prompt": records[own[0]].question, "references": [records[at].text for at in own]}
            for own in groups.values()
        ]
        return Answers(columns, list(groups.values()), prompts=self._prompts(path, firsts), truth=truth)

    def prompts(self, path: str, records: Sequence[Record]) -> Tokenized:
        columns = {"prompts": self._prompts(path, records), "seed": np.arange(len(records))}
        return Tokenized(columns, [record.question for record in records])

    def _prompts(self, path: str, records: Sequence[Record]) -> Ragged:
        with libraries_muted():
            rows = [self._prompt(record) for record in records]
        if long := sum(len(row) > self.room for row in rows):
            part = "first" if self.pairs else "last"
            warn(f"{long:,} of the {len(rows):,} prompts of {path} are cut to their {part} {self.room} tokens")
        return Ragged(
            (self._cut("source", row) if self.pairs else row[-self.room :] for row in rows), left=not self.pairs
        )

    def _cut(self, name: str, tokens: list[int]) -> list[int]:
        """An encoder's input keeps its end token."""
        return tokens[:-1][: self.context - 1] + tokens[-1:] if name == "source" else tokens[: self.context]

    def _turns(self, record: Record) -> list[Message] | None:
        """None where the prompt is taken as it is."""
        if not isinstance(record.prompt, list):
            return [{"role": "user", "content": record.prompt}] if self.chat and record.prompt else None
        if self.pairs or not self.tokenizer.chat_template:
            raise ConfigError(
                f"{record.place}, has messages, and {self.name} has no chat template. Choose a model that was tuned "
                "for chat, or give each record a prompt and a completion."
            )
        return record.prompt

    def _rendered(self, record: Record, turns: Sequence[Message], *, to_answer: bool = False) -> list[int]:
        settings = {"tools": record.tools, "add_generation_prompt": to_answer, "strftime_now": _TODAY.strftime}
        try:
            text = self.tokenizer.apply_chat_template(turns, tokenize=False, **settings)
        except Exception as error:  # A template raises what it likes.
            raise ConfigError(f"{record.place}, does not suit the chat template of {self.name}: {error}") from error
        return self._tokens(text)

    def _tokens(self, text: str, special: bool = False) -> list[int]:
        return list(self.tokenizer.backend_tokenizer.encode(text, add_special_tokens=special).ids)

    def _prompt(self, record: Record) -> list[int]:
        if turns := self._turns(record):
            return self._rendered(record, turns, to_answer=True)
        return (self._tokens(record.question, special=True) if record.prompt else []) or [self.start]

    def _row(self, record: Record) -> dict[str, list[int]]:
        turns = self._turns(record)
        if self.pairs:
            answer = self._tokens(record.text, special=True)
            return {"inputs": [self.start, *answer[:-1]], "targets": answer, "source": self._prompt(record)}
        if turns and record.answer:
            tokens, spans = self._chat(record, [*turns, record.answer])
        else:
            prompt, end = self._prompt(record), self.tokenizer.eos_token_id
            tokens = [*prompt, *self._tokens(record.text), *[end] * (end is not None)]
            spans = [(len(prompt), len(tokens))]
        targets = [PADDING] * len(tokens)
        for start, stop in spans:
            targets[start:stop] = tokens[start:stop]
        return {"inputs": tokens[:-1], "targets": targets[1:]}

    def _chat(self, record: Record, turns: Sequence[Message]) -> tuple[list[int], list[tuple[int, int]]]:
        """An answer runs from where the chat stops agreeing with its prompt, to the end of its turn."""
        tokens = self._rendered(record, turns)

        def span(at: int) -> tuple[int, int]:
            so_far = tokens if at == len(turns) - 1 else self._rendered(record, turns[: at + 1])
            if tokens[: len(so_far)] == so_far:
                return _agreed(self._rendered(record, turns[:at], to_answer=True), tokens), len(so_far)
            # The template treats a last turn apart, as Qwen3's does. So see what another answer would change.
            other = [*turns[:at], turns[at] | {"content": _OTHER_ANSWER}]
            closing = _agreed(self._rendered(record, other)[::-1], so_far[::-1])
            changed = self._rendered(record, [*other, *turns[at + 1 :]])
            return _agreed(changed, tokens), len(tokens) - _agreed(changed[::-1], tokens[::-1]) + closing

        own = (at for at, turn in enumerate(turns) if at and turn["role"] == "assistant" and turn.get("weight") != 0)
        return tokens, list(map(span, own))


def _agreed(first: Sequence[int], second: Sequence[int]) -> int:
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))))


def scores(model: Any, batch: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Each example's summed loss, and its count of targets."""
    pieces, totals = batch["pieces"], torch.zeros_like(batch["tokens"], dtype=torch.float32)
    for piece in pieces:
        losses = F.cross_entropy(_logits(model, piece).float(), piece["targets"], reduction="none")
        totals = totals.index_add(0, piece["owners"], losses)
    if not model.training and (group := sharding.group_of(model)).size > 1:  # Its ranks must run it equally often.
        for _ in range(len(pieces), max(group.gather(len(pieces)))):
            _logits(model, pieces[0])
    return {"total_loss": totals, "tokens": batch["tokens"]}


def _logits(model: Any, piece: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """Only at the targets, since logits take more time and memory than anything else in a small model."""
    # Attention is causal, so what stands in for the padding reaches no token that counts.
    inputs, places, chosen = {"input_ids": piece["inputs"].clamp(min=0)}, piece["places"], []
    if "source" in piece:
        inputs = {**_masked(piece["source"]), "decoder_input_ids": inputs["input_ids"]}

    def choose(_: Any, arguments: Sequence[torch.Tensor]) -> torch.Tensor:
        chosen.append(True)
        return arguments[0].flatten(0, 1).index_select(0, places)[None]

    compiled = torch.compiler.is_compiling() or hasattr(model, "_orig_mod")  # A new hook would compile it anew.
    head = None if compiled else model.get_output_embeddings()
    with contextlib.nullcontext() if head is None else head.register_forward_pre_hook(choose):
        logits: torch.Tensor = model(**inputs, use_cache=False).logits.flatten(0, 1)
    return logits if chosen else logits.index_select(0, places)


def _masked(tokens: torch.Tensor) -> dict[str, torch.Tensor]:
    return {"input_ids": tokens.clamp(min=0), "attention_mask": (tokens != PADDING).long()}


@torch.no_grad()
def written(model: Any, tokenizer: Any, prompts: torch.Tensor, most: int, temperature: float = 0) -> list[str]:
    stops = np.ravel(model.generation_config.eos_token_id or tokenizer.eos_token_id or 0).tolist()
    manner = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {"do_sample": False}
    with libraries_muted():
        rows = model.generate(
            **_masked(prompts),
            **manner,
            max_new_tokens=most,
            num_beams=1,
            use_cache=True,
            pad_token_id=stops[0],
            synced_gpus=sharding.group_of(model).size > 1,
        )
    new = rows[:, 1 if model.config.is_encoder_decoder else prompts.shape[1] :].tolist()
    ended = (list(itertools.takewhile(lambda token: token not in stops, row)) for row in new)
    return [tokenizer.backend_tokenizer.decode(row).strip() for row in ended]
