import gzip
import json
import math
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import milepost as mp
from milepost.datasets.text import read_text
from milepost.tasks import hugging_face
from milepost.tasks.language import LanguageModelling

from support import final, results

TEXT = "the cat sat on the mat.\nthe dog sat on the log.\n" * 20
HELD_OUT = "the cat sat on the log.\nthe dog sat on a mat"
SMALL = "context: 16, width: 32, layers: 1, heads: 2, new_tokens: 16"
SHAKESPEARE = Path(os.environ.get("MILEPOST_DATA", "")) / "tinyshakespeare" / "input.txt"


def job(folder, task=SMALL, steps=6, text=TEXT):
    (folder / "train.txt").write_text(text, encoding="utf-8")
    (folder / "val.txt").write_text(HELD_OUT)
    (folder / "job.yaml").write_text(
        f"task: {{kind: language, {task}}}\ndata: {{train: train.txt, eval: val.txt}}\neval: {{batch_size: 2}}\n"
        f"train: {{max_steps: {steps}, schedule_steps: {steps}, batch_size: 8}}\nrun: {{model_dir: run}}"
    )
    return folder / "job.yaml"


def loss_by_hand(logits_of, tokens, context):
    """Token by token, each from the part of its window that precedes it. `tokens[0]` is the start."""
    total = 0.0
    with torch.no_grad():
        for at in range(1, len(tokens)):
            seen = tokens[(at - 1) // context * context : at]
            total -= logits_of(torch.tensor([seen]))[0, -1].double().log_softmax(0)[tokens[at]].item()
    return total / (len(tokens) - 1)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    folder, tokenizer = tmp_path_factory.mktemp("published"), tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([TEXT], vocab_size=270, special_tokens=["<end>"], show_progress=False)
    tokenizer.enable_truncation(8)
    tokenizer.save(str(folder / "tokenizer.json"))
    fast = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"), eos_token="<end>")
    fast.save_pretrained(folder)
    shape = {"vocab_size": 272, "n_positions": 12, "n_embd": 16, "n_layer": 1, "n_head": 2, "initializer_range": 0.5}
    config = transformers.GPT2Config(**shape, bos_token_id=0, eos_token_id=0)
    torch.manual_seed(1)
    transformers.GPT2LMHeadModel(config).half().save_pretrained(folder)
    return folder


def test_each_character_is_scored_once_and_strangers_as_one_unknown_token(cli, run, tmp_path):
    config = job(tmp_path)
    (tmp_path / "val.txt").write_text(text := f"{HELD_OUT} 😀Z", encoding="utf-8")
    code, _, error = cli("train", config)
    assert code == 0 and "2 in all" in error and "'Z', '😀'" in error
    tokens = ["".join(sorted(set(TEXT))).find(character) + 1 for character in f"\n{text}"]
    expected, (result,) = loss_by_hand(mp.load(run / "export" / "best"), tokens, 16), results(run)
    assert len(text) % 16 and "probe" in result["checks"]
    assert result["metrics"] == pytest.approx({"loss": expected, "perplexity": math.exp(expected)}, rel=1e-5)


def test_it_learns_and_continues_each_line_whatever_the_batch(cli, run, tmp_path):
    config = job(tmp_path, f"{SMALL}, temperature: 0", 200, "the cat sat on the mat.\nDogs bark!\n" * 32)
    assert cli("train", config, "-o", "train.optimizer.lr=0.01")[0] == 0
    (tmp_path / "prompts.txt").write_bytes(b"the cat\r\n\r\nthe cat sat on the mat.\r\n")
    assert json.loads(cli("predict", run, "prompts.txt", "--json")[1])["predictions"] == [
        {"input": "the cat", "continuation": " sat on the mat."},
        {"input": "the cat sat on the mat.", "continuation": "\nDogs bark!\nthe "},
    ]
    (tmp_path / "prompts.txt").write_text("the\nthe\n")
    hot = ("predict", run, "prompts.txt", "--json", "--config", config)
    config.write_text(config.read_text().replace("temperature: 0", "temperature: 5"))
    first, second = json.loads(printed := cli(*hot)[1])["predictions"]
    assert first != second and cli(*hot, "--batch-size", 1)[1] == printed


def test_micro_batches_with_unequal_tokens_give_the_whole_batchs_update(tmp_path, run, other):
    (path := tmp_path / "short.txt").write_text(TEXT[:49])
    task = LanguageModelling(**LanguageModelling.infer({"context": 16, "layers": 1, "dropout": 0}, str(path)))
    data, sgd = task.read_data(str(path), "train"), {"name": "sgd", "lr": 1}
    mp.Estimator(task, model_dir=run).train(lambda: mp.Batches(data, 4), 1, optimizer=sgd)
    mp.Estimator(task, model_dir=other).train(lambda: mp.Batches(data, 4, micro_batches=4), 1, optimizer=sgd)
    torch.testing.assert_close(mp.load(run).state_dict(), mp.load(other).state_dict())


@pytest.mark.parametrize("kind", ["characters", "hugging face"])
def test_a_run_resumes_exactly_and_is_read_without_its_config(cli, run, other, tmp_path, request, kind):
    task = SMALL if kind == "characters" else f"model: {request.getfixturevalue('published')}"
    config = job(tmp_path, task, text=TEXT + "${HOME}:\xa0\x85\u2028'\"\\\t\ue000")
    assert cli("train", config, "--model-dir", other)[0] == cli("train", config, "-o", "train.max_steps=2")[0] == 0
    code, _, error = cli("train", run / "resolved.yaml", "-o", "train.max_steps=6")
    assert code == 0 and "changed" not in error and final(run) == final(other)
    assert cli("verify", run, "--replay")[0] == 0


def test_a_checkpoint_is_not_resumed_with_another_vocabulary(cli, tmp_path):
    cli("train", job(tmp_path, steps=1))
    code, _, error = cli("train", job(tmp_path, text=TEXT.replace("c", "b")))
    assert code == 2 and "labels (unknown, \\n," in error


def test_a_hugging_face_model_matches_its_library_and_outlives_its_folder(cli, run, tmp_path, published, monkeypatch):
    import transformers

    folder = shutil.copytree(published, tmp_path / "tiny")
    config = job(tmp_path, "model: tiny, temperature: 0, new_tokens: 5", 1)
    monkeypatch.chdir(folder)
    assert cli("train", config, "-o", "train.optimizer.lr=0", "-o", "eval.when=external")[0] == 0
    monkeypatch.chdir(tmp_path)
    shutil.rmtree(folder)
    assert cli("evaluate", run)[0] == 0
    model = transformers.AutoModelForCausalLM.from_pretrained(published, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(published)
    expected = loss_by_hand(lambda tokens: model(tokens).logits, [0, *tokenizer.encode(HELD_OUT)], 12)
    assert results(run)[0]["metrics"]["loss"] == pytest.approx(expected, rel=1e-5)
    assert mp.fingerprint(mp.load(run)) == mp.fingerprint(model)
    (tmp_path / "prompts.txt").write_text("the cat")
    prompt = torch.tensor([[0, *tokenizer.encode("the cat")]])
    written = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=5, do_sample=False)
    (row,) = json.loads(cli("predict", run, "prompts.txt", "--json")[1])["predictions"]
    assert row["input"] + row["continuation"] == tokenizer.decode(written[0], skip_special_tokens=True)

    monkeypatch.setattr(hugging_face, "fetch", pytest.fail)
    code, _, error = cli("evaluate", run, "-o", "task.tokenizer=null")
    assert code == 2 and "needs its architecture and tokenizer" in error


def test_a_kept_architecture_cannot_name_code(published):
    kept = json.loads(hugging_face.fetch(str(published))["architecture"])
    named = {"attn_implementation": "eager", "_attn_implementation": "eager", "auto_map": {"AutoModel": "own.Model"}}
    config = hugging_face.config_of(json.dumps(kept | named))
    assert config._attn_implementation is None and not hasattr(config, "auto_map")
    for change, message in (({"model_type": "own"}, "its type is 'own'"), ({"eye": {"model_type": "vit"}}, "alone")):
        with pytest.raises(mp.ConfigError, match=message):
            hugging_face.config_of(json.dumps(kept | change))


def test_a_long_text_has_the_same_tokens_in_chunks(published, monkeypatch):
    vocabulary = hugging_face.Subwords(hugging_face.fetch(str(published))["tokenizer"])
    whole = vocabulary.encode(TEXT)
    monkeypatch.setattr(hugging_face, "_CHUNK", 30)
    assert np.array_equal(vocabulary.encode(TEXT), whole) and vocabulary.decode(whole.tolist()) == TEXT


@pytest.mark.parametrize(
    ("lost", "override", "message"),
    [
        ("tokenizer*", "task.context=8", "tokenizer"),
        ("*.safetensors", "task.context=8", "the weights of"),
        ("config.json", "task.context=8", "no config.json"),
        ("nothing", "task.model=./absent", "./absent is neither"),
        ("nothing", "task.context=13", "task.context must be at most 12"),
        ("nothing", "task.layers=2", "task.layers is a setting of the character model"),
    ],
)
def test_a_model_that_cannot_be_used_is_named(cli, tmp_path, published, lost, override, message):
    shutil.copytree(published, tmp_path / "tiny", ignore=shutil.ignore_patterns(lost))
    code, _, error = cli("train", job(tmp_path, "model: tiny"), "-o", override)
    assert code == 2 and message in error


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_text_as_editors_save_it(tmp_path, encoding, pack):
    (tmp_path / "a").write_bytes(pack("\ufeffcafe\u0301\r\n😀\rend\n\x1a".encode(encoding)))
    assert read_text(str(tmp_path / "a")) == "café\n😀\nend\n"


def test_the_parts_of_a_split_make_up_the_text(tmp_path):
    (path := tmp_path / "a").write_bytes("déjà vu, €5!\n".encode("cp1252"))
    assert [read_text(str(path), "cp1252", split) for split in ([0, 0.7], [0.7, 1])] == ["déjà vu, ", "€5!\n"]


@pytest.mark.parametrize(
    ("data", "override", "message"),
    [
        (b"one\r\ntwo\r\ncaf\xe9", "", "train.txt, line 3, is not UTF-8 text"),
        (TEXT.encode("utf-16-le"), "", "encoding: utf-16-le"),
        (gzip.compress(TEXT.encode())[:-9], "", "cut short"),
        (b"PK\x03\x04", "", "is a zip archive"),
        (b"\xef\xbb\xbf\r\n", "", "holds no text"),
        (b"brief", "", "it has 5 tokens, and a window has 16"),
        (b"text", "data.train.encoding=morse", "not 'morse'"),
        (b"text", "data.train.split=0.9", "must be two rising numbers from 0 to 1"),
        (b"text", "data.train.split=[0, 90]", "must be two rising numbers from 0 to 1"),
        (b"text", "data={train: {path: train.txt, separator: ';'}}", "separator is an option for tables"),
        (b"text", "task.heads=3", "task.width must be a multiple of twice the 3 heads"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_text_is_named_before_training(cli, run, tmp_path, data, override, message):
    config = job(tmp_path)
    (tmp_path / "train.txt").write_bytes(data)
    code, _, error = cli("train", config, *(("-o", override) if override else ()))
    assert code == 2 and message in error and not run.exists()


@pytest.mark.skipif(not SHAKESPEARE.exists(), reason="needs Tiny Shakespeare in $MILEPOST_DATA")
def test_the_shakespeare_example_learns_more_than_letter_frequencies(cli, run):
    example = Path(__file__).parents[2] / "examples" / "shakespeare.yaml"
    brief = ("train.max_steps=40", "task.layers=1", "task.width=64")
    assert cli("train", example, "--model-dir", run, *(word for item in brief for word in ("-o", item)))[0] == 0
    (result,) = results(run)
    assert result["examples"] == math.ceil(111_539 / 64) and result["metrics"]["loss"] < 3  # Frequencies give 3.35.
