import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

import milepost as mp
from milepost.datasets.records import Layout, read_records
from milepost.tasks import answers
from milepost.tasks.language import LanguageModelling
from milepost.tasks.text_scores import TextScores

from support import final, results
from tiny_models import COLOURS, PAIRS, TEMPLATE, published, write_records

transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")

REFERENCES = [*PAIRS, {"prompt": "colour of sky?", "completion": "blue, it is"}]
SCORED = "generate: [exact_match, bleu, chrf, rouge_l], new_tokens: 24"
LORA = "lora: {rank: 4, targets: all-linear, dropout: 0.1}"


def said(*contents):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(contents)]


def job(kind="chat", task=LORA, steps=4, train=PAIRS, evaluated=REFERENCES, lr=0.02, run=""):
    write_records("train.jsonl", train)
    write_records("val.jsonl", evaluated)
    Path("job.yaml").write_text(
        f"task: {{kind: language, model: {kind if kind == 'own' else published(kind)}, {task}}}\n"
        f"data: {{train: train.jsonl, eval: val.jsonl}}\nrun: {{model_dir: run, save_checkpoints_steps: 500, {run}}}\n"
        f"train: {{max_steps: {steps}, schedule_steps: {steps}, batch_size: 4, optimizer: {{lr: {lr}}}}}"
    )
    return "job.yaml"


def train(cli, *arguments):
    code, _, error = cli("train", *arguments)
    assert code == 0, error
    return error


def loss_by_hand(model, tokenizer, chats):
    """By transformers' own loss, one chat at a time. Each part is a text, and whether it is an answer."""
    total = count = 0
    for parts in chats:
        encoded = [(tokenizer.encode(text, add_special_tokens=False), scored) for text, scored in parts]
        tokens = torch.tensor([[token for own, _ in encoded for token in own]])
        labels = torch.tensor([[token if scored else -100 for own, scored in encoded for token in own]])
        with torch.no_grad():
            total += model(tokens, labels=labels).loss.item() * (own := int((labels[0, 1:] >= 0).sum()))
        count += own
    return total / count


def as_chats(pairs):
    return [
        [(f"<user>{pair['prompt']}<end><assistant>", False), (f"{pair['completion']}<end>", True)] for pair in pairs
    ]


def opened(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize(
    ("kind", "records", "chats"),
    [
        ("chat", REFERENCES, as_chats(REFERENCES)),
        ("plain", PAIRS, [[(pair["prompt"], False), (f"{pair['completion']}<end>", True)] for pair in PAIRS]),
        (
            "plain",
            [{"text": "it is"}, {"text": "sky"}],
            [[("<end>", False), (f"{t}<end>", True)] for t in ("it is", "sky")],
        ),
        (
            "chat",
            [{"messages": [{"role": "system", "content": "be"}, *said("sky?", "blue", "snow?", "white", "thanks")]}],
            [
                [
                    ("<system>be<end><user>sky?<end><assistant>", False),
                    ("blue<end>", True),
                    ("<user>snow?<end><assistant>", False),
                    ("white<end>", True),
                ]
            ],
        ),
    ],
    ids=["templated", "pairs", "texts", "messages"],
)
def test_the_loss_is_that_of_the_answers_tokens_alone(cli, run, monkeypatch, kind, records, chats):
    monkeypatch.setattr(answers, "_MOST_TOKENS", 40)
    train(cli, job(kind, steps=1, train=records, evaluated=records, lr=0))
    (result,) = results(run)
    assert result["metrics"]["loss"] == pytest.approx(loss_by_hand(*opened(published(kind)), chats), rel=1e-5)
    assert "probe" in result["checks"] and result["examples"] == min(len(records), 4)


def test_every_answer_counts_where_a_template_treats_the_last_turn_apart(cli, run):
    (tokenizer := opened(shutil.copytree(published("chat"), "own"))[1]).chat_template = TEMPLATE.replace(
        "{{ m.content }}", "{% if loop.last and m.role == 'assistant' %}(hm){% endif %}{{ m.content }}"
    )
    tokenizer.save_pretrained("own")
    turns = said("sky?", "blue", "sea?", "wrong", "snow?", "white")
    turns[3]["weight"] = 0
    train(cli, job("own", steps=1, train=(chats := [{"system": "be", "messages": turns}]), evaluated=chats, lr=0))
    parts = ["<system>be<end><user>sky?<end><assistant>", "blue<end>"]
    parts += ["<user>sea?<end><assistant>wrong<end><user>snow?<end><assistant>", "(hm)white<end>"]
    expected = loss_by_hand(*opened("own"), [[(text, at % 2) for at, text in enumerate(parts)]])
    assert results(run)[0]["metrics"]["loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("answer", "reference", "score"),
    [("दिल", "दाल", 0), ("กิน", "กัน", 0.5), ("今天很好", "今天不好", 0.75), ("Été, 2 fois!", "été 2 fois", 1)],
)
def test_rouge_knows_the_words_of_other_scripts(answer, reference, score):
    scores = TextScores(["rouge_l"])
    scores.update({"answer": [answer]}, [{"prompt": "", "references": [reference]}])
    assert scores.compute() == {"rouge_l": pytest.approx(score)}


def test_an_encoder_is_no_language_model(cli):
    assert "is an encoder, which sees what it is to predict" in cli("train", job("bert"))[2]


def test_a_base_in_half_precision_is_merged_in_single_and_stays_as_it_began(cli, run):
    train(cli, job(task=f"{LORA}, base_dtype: bf16"))
    assert cli("export", run, "--format", "hf", "--format", "peft", "--output", "both")[0] == 0
    (check,) = (
        own["check"]
        for own in json.loads(Path("both/metadata.json").read_text())["files"].values()
        if own["format"] == "hf"
    )
    assert opened("both")[0].dtype == torch.float32 and check["difference"] < 1e-4
    code, _, error = cli("train", job(steps=8))
    assert code == 2 and "has its base in bf16" in error


def test_logits_are_computed_only_at_the_targets(cli):
    job()
    task = LanguageModelling(**LanguageModelling.infer({"model": published("chat")}, "train.jsonl"))
    model, batch, shapes = task.build_model(), next(iter(mp.Batches(task.read_data("train.jsonl", "train"), 4))), []
    model.lm_head.register_forward_hook(lambda _, __, logits: shapes.append(logits.shape))
    loss = task.loss(model, batch)
    assert shapes == [(1, loss.count, 304)] and loss.count < batch["pieces"][0]["inputs"].numel() / 2


@pytest.mark.parametrize(("kind", "task"), [("chat", LORA), ("t5", "context: 64")])
def test_it_learns_to_answer_and_predicts_from_any_file(cli, run, kind, task):
    train(cli, job(kind, f"{task}, {SCORED}", 120, lr=0.02 if kind == "chat" else 0.01))
    (result,) = results(run)
    assert [result["metrics"][name] for name in ("exact_match", "bleu", "chrf", "rouge_l")] == pytest.approx([1] * 4)
    assert result["details"]["answers"][0] == {
        "prompt": "colour of sky?",
        "answer": "it is blue",
        "reference": "it is blue",
    }
    Path("prompts.txt").write_text("".join(f"{pair['prompt']}\n" for pair in PAIRS))
    write_records("prompts.jsonl", [{"id": at, "prompt": pair["prompt"]} for at, pair in enumerate(PAIRS)])
    for file in ("prompts.txt", "train.jsonl", "prompts.jsonl"):
        rows = json.loads(cli("predict", run, file, "--json")[1])["predictions"]
        assert [row["answer"] for row in rows] == list(COLOURS.values())
    assert rows[2] == {"input": "colour of snow?", "id": 2, "answer": "white"}


def test_scores_are_the_libraries_own_at_any_batch_size(cli, run, other):
    sacrebleu = pytest.importorskip("sacrebleu")
    train(cli, job(task=f"{LORA}, {SCORED}", steps=25))
    train(cli, "job.yaml", "--model-dir", other, "-o", "eval.batch_size=1")
    (result,), (single,) = results(run), results(other)
    assert result["metrics"] == pytest.approx(single["metrics"], rel=1e-5)
    model, tokenizer, written = mp.load(run), opened(published("chat"))[1], []
    for pair in PAIRS:
        inputs = tokenizer.apply_chat_template(said(pair["prompt"]), add_generation_prompt=True, return_tensors="pt")
        tokens = model.generate(**inputs, max_new_tokens=24, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        written.append(tokenizer.decode(tokens, skip_special_tokens=True).strip())
    references = [list(COLOURS.values()), ["blue, it is", None, None, None]]
    expected = {
        "bleu": sacrebleu.corpus_bleu(written, references).score / 100,
        "chrf": sacrebleu.corpus_chrf(written, references).score / 100,
    }
    assert 0 < expected["chrf"] < 1 and {name: result["metrics"][name] for name in expected} == pytest.approx(expected)
    for name in ("exact_match", "bleu", "chrf", "rouge_l", "loss"):
        low, high = result["intervals"][name]
        assert low <= result["metrics"][name] <= high and low < high


@pytest.mark.parametrize("more", ["", ", base_dtype: bf16, activation_checkpointing: true"])
def test_lora_resumes_exactly_without_its_base_and_saves_only_the_adapter(cli, run, other, more):
    shutil.copytree(published("chat"), "own")
    train(cli, job("own", LORA + more, 6), "--model-dir", other)
    train(cli, "job.yaml", "-o", "train.max_steps=3")
    shutil.rmtree("own")
    assert "changed" not in train(cli, run / "resolved.yaml", "-o", "train.max_steps=6") and final(run) == final(other)
    assert cli("verify", run, "--replay")[0] == 0
    saved = safetensors.torch.load_file(Path(mp.checkpoints(run)[-1].path) / "model.safetensors")
    assert saved and all("lora_" in name for name in saved)
    dtypes = {item.requires_grad: item.dtype for item in mp.load(run).parameters()}
    assert dtypes == {True: torch.float32, False: torch.bfloat16 if more else torch.float32}


def test_activation_checkpointing_changes_no_bit(cli, run, other):
    train(cli, job(), "--model-dir", other)
    train(cli, job(task=f"{LORA}, activation_checkpointing: true"))
    assert final(run) == final(other) and mp.load(run).get_base_model().model.layers[0].gradient_checkpointing


def test_both_exports_open_with_from_pretrained_and_give_the_recorded_loss(cli, run):
    train(cli, job(task=f"{LORA}, {SCORED}", steps=8))
    for form in ("hf", "peft", "hf,peft"):
        code, _, error = cli("export", run, "--format", form, "--output", form)
        assert code == 0, error
    merged, tokenizer = opened("hf")
    assert not any("lora" in name for name in merged.state_dict()) and tokenizer.chat_template
    assert not list(Path("peft").rglob("model.safetensors"))
    adapted = [peft.AutoPeftModelForCausalLM.from_pretrained(folder) for folder in ("peft", "hf,peft/adapter")]
    recorded = results(run)[0]["metrics"]["loss"]
    for model in (merged, opened("hf,peft")[0], *adapted):
        assert loss_by_hand(model, tokenizer, as_chats(REFERENCES)) == pytest.approx(recorded, abs=1e-4)
    assert abs(loss_by_hand(*opened(published("chat")), as_chats(REFERENCES)) - recorded) > 0.1


def test_a_changed_base_is_refused_wherever_it_would_matter(cli, run, other):
    shutil.copytree(published("chat"), "own")
    train(cli, job("own", steps=1))
    tensors = safetensors.torch.load_file("own/model.safetensors")
    safetensors.torch.save_file({name: item + 0.1 for name, item in tensors.items()}, "own/model.safetensors")
    for arguments in (("job.yaml", "-o", "train.max_steps=2"), (run / "resolved.yaml", "--model-dir", other)):
        code, _, error = cli("train", *arguments)
        assert code == 2 and "the base has changed" in error
    code, _, error = cli("export", run, "--format", "peft", "--output", "adapter")
    assert code and "Its base is no longer" in error and not Path("adapter").exists()
    assert cli("export", run, "--format", "hf", "--output", "merged")[0] == 0


def test_what_is_cut_is_counted(cli):
    long = [{"prompt": "sky " * 40, "completion": "blue"}, {"prompt": "sky", "completion": "blue " * 40}]
    error = train(cli, job(task=f"{LORA}, {SCORED}, context: 40", steps=1, train=PAIRS + long, evaluated=long))
    assert "2 of the 6 records" in error and "train.jsonl, line 5" in error and "Nothing is left of 1 of" in error
    assert "1 of the 2 prompts" in error


def test_tables_and_json_hold_the_same_records(tmp_path):
    pl = pytest.importorskip("polars")
    chats = [{"messages": said(pair["prompt"], pair["completion"])} for pair in PAIRS]
    write_records(tmp_path / "a.jsonl", chats)
    (tmp_path / "a.json").write_text(json.dumps(chats, indent=2), "utf-8-sig")
    pl.DataFrame(chats).write_parquet(tmp_path / "a.parquet")
    pl.DataFrame({"messages": [json.dumps(chat["messages"]) for chat in chats]}).write_csv(tmp_path / "a.csv")
    shared = [
        [{"from": "human", "value": pair["prompt"]}, {"from": "gpt", "value": pair["completion"]}] for pair in PAIRS
    ]
    write_records(tmp_path / "b.jsonl", [{"conversations": turns} for turns in shared])
    write_records(tmp_path / "c.jsonl", [{"prompt": c["messages"][:1], "completion": c["messages"][1:]} for c in chats])
    for file in tmp_path.iterdir():
        found = read_records(str(file), Layout(), "answers", answered=True)
        assert [[*record.prompt, record.answer] for record in found] == [chat["messages"] for chat in chats], file
    assert read_records(str(tmp_path / "a.json"), Layout(), "answers", answered=True)[1].place.endswith("line 14")


def test_named_columns_are_held_out_by_prompt(cli, run):
    with open("all.csv", "w", newline="") as file:
        csv.writer(file).writerows([("mr", "ref"), *((f"sky {at // 3}", f"NA\n{at}") for at in range(60))])
    job(task="lora: {}, prompt: mr, completion: ref", steps=1)
    train(cli, "job.yaml", "-o", "data=all.csv")
    layout = Layout(prompt="mr", completion="ref")
    parts = [read_records("all.csv", layout, "answers", answered=True, split=split) for split in ([0, 0.9], [0.9, 1])]
    assert list(map(len, parts)) == [54, 6] and not {item.prompt for item in parts[0]} & {
        item.prompt for item in parts[1]
    }
    assert results(run)[0]["examples"] == 2 and parts[0][0].text.startswith("NA\n")


@pytest.mark.parametrize(
    ("kind", "task", "line", "message"),
    [
        ("chat", LORA, '{"prompt": "a", "completion": "b"', "train.jsonl, line 5, is not JSON"),
        ("chat", LORA, '{"prompt": "a", "completion": " "}', "line 5, has no answer"),
        ("chat", LORA, '{"prompt": "a", "competion": "b"}', "line 5, has no 'completion'. Did you mean competion?"),
        ("chat", LORA, '{"prompt": {"a": 1}, "completion": "b"}', "line 5, must have text as its 'prompt'"),
        ("chat", LORA, "[1]", "line 5, must be a JSON object"),
        ("chat", LORA, json.dumps({"messages": said("a")}), "line 5, has no answer"),
        ("chat", LORA, '{"messages": [{"role": "asistant", "content": "a"}]}', "Did you mean assistant?"),
        ("plain", LORA, json.dumps({"messages": said("a", "b")}), "has no chat template"),
        ("chat", "lora: {targets: [q_proj, v_prj]}", "", "Did you mean v_proj?"),
        ("chat", "base_dtype: bf16", "", "task.base_dtype is for the frozen weights"),
        ("chat", "generate: [blue]", "", "task.generate must be"),
        ("chat", "context: 2", "", "begins within task.context"),
        ("plain", "text: prompt, generate: [bleu]", "", "task.generate needs prompts and answers"),
    ],
    ids=lambda value: value[-24:],
)
def test_bad_input_is_named_before_the_first_step(cli, run, kind, task, line, message):
    job(kind, task)
    with open("train.jsonl", "a") as file:
        file.write(line)
    code, _, error = cli("train", "job.yaml")
    assert code == 2 and message in error and not (run / "checkpoints").exists()


@pytest.mark.slow
@pytest.mark.parametrize("way", ["sidecar", "ddp", "fsdp"])
def test_answers_are_scored_alike_in_a_sidecar_and_on_two_ranks(cli, run, other, way):
    task = f"lora: {{targets: all-linear}}, {SCORED}"
    train(cli, job(task=task, steps=12), "--model-dir", other)
    more = ("-o", "eval.when=sidecar") if way == "sidecar" else ("--processes", 2, "-o", f"run.train_distribute={way}")
    command = [sys.executable, "-m", "milepost", "train", "job.yaml", "--model-dir", run, "-o", "eval.batch_size=3"]
    subprocess.run([*command, *map(str, more)], check=True, timeout=200)
    assert results(run)[0]["metrics"] == pytest.approx(results(other)[0]["metrics"], rel=1e-3)
    assert cli("verify", run)[0] == 0 and len(list((run / "frozen_tensors").iterdir())) == 1


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["chat", "t5"])
def test_an_adapted_model_exports_to_onnx(cli, run, kind):
    pytest.importorskip("onnxruntime")
    train(cli, job(kind, f"{LORA}, {SCORED}"))
    code, _, error = cli("export", run, "--output", "served")
    assert code == 0 and Path("served/model.onnx").exists(), error


def test_a_tables_header_may_have_capitals(tmp_path):
    (path := tmp_path / "pairs.csv").write_text("Prompt,COMPLETION\nsky?,blue\n")
    (record,) = read_records(str(path), Layout(), "answers", answered=True)
    assert (record.prompt, record.text) == ("sky?", "blue")
