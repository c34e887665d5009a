"""Hugging Face models with random weights, saved as published ones are."""

import functools
import json
import tempfile
from pathlib import Path

import pytest
import torch

TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
COLOURS = {"sky": "it is blue", "grass": "it is green", "snow": "white", "the night sea": "it is as black as it gets"}
PAIRS = [{"prompt": f"colour of {thing}?", "completion": colour} for thing, colour in COLOURS.items()]
_SPECIAL = ["<pad>", "<end>", "<start>", "<user>", "<assistant>", "<system>"]
_FOLDER = tempfile.TemporaryDirectory(prefix="milepost-tiny-")


def write_records(path, records):
    Path(path).write_text("".join(f"{json.dumps(record)}\n" for record in records))


@functools.cache
def published(kind):
    """`chat` and `plain` are Llamas, and the others `t5` and `bert`."""
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    pytest.importorskip("peft")
    folder, backend = Path(tempfile.mkdtemp(dir=_FOLDER.name)) / kind, tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator([str(PAIRS)] * 2, vocab_size=300, special_tokens=_SPECIAL, show_progress=False)
    if kind in ("t5", "bert"):
        first, marks = "<start> " * (kind == "bert"), [("<end>", 1), ("<start>", 2)]
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            f"{first}$A <end>", f"{first}$A <end> $B:1 <end>:1", marks
        )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(backend.to_str()),
        eos_token="<end>",
        pad_token="<pad>",
        chat_template=TEMPLATE if kind == "chat" else None,
        model_input_names=["input_ids", *["token_type_ids"] * (kind == "bert"), "attention_mask"],
    ).save_pretrained(folder)
    ends = {"vocab_size": 304, "pad_token_id": 0, "eos_token_id": 1}
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, **ends}
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        if kind == "t5":
            small = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
            model = transformers.T5ForConditionalGeneration(
                transformers.T5Config(**small, **ends, decoder_start_token_id=0)
            )
        elif kind == "bert":
            config = transformers.BertConfig(**shape, max_position_embeddings=40, initializer_range=0.1)
            model = transformers.BertModel(config)
        else:
            config = transformers.LlamaConfig(
                **shape, max_position_embeddings=96, initializer_range=0.2, tie_word_embeddings=True
            )
            model = transformers.LlamaForCausalLM(config)
    model.save_pretrained(folder)
    return folder
