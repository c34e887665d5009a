import csv
import json
import random
from pathlib import Path

import pytest
import torch

import milepost as mp
from milepost.tasks.text import TextClassification

from support import final, results
from tiny_models import published, write_records

transformers = pytest.importorskip("transformers")

THINGS = {"sky": "blue", "grass": "green", "snow": "white"}


def rows(count, seed):
    chance = random.Random(seed)
    for number in range(count):
        thing, words = chance.choice(list(THINGS)), chance.choices(["it", "is", "as", "the"], k=chance.randint(2, 9))
        words.insert(chance.randrange(len(words)), thing)
        price = 5000 + 1000 * list(THINGS).index(thing)
        yield {
            "id": f"r{number}",
            "body": " ".join(words),
            "shop": "ab"[number % 2],
            "colour": THINGS[thing],
            "price": price,
        }


def job(task="label: colour", steps=60):
    for name, count in (("train", 200), ("val", 40)):
        with open(f"{name}.csv", "w", newline="") as file:
            table = csv.DictWriter(file, next(rows(1, 0)))
            table.writeheader()
            table.writerows(rows(count, count))
    Path("job.yaml").write_text(
        f"task: {{kind: text, model: {published('bert')}, {task}}}\ndata: {{train: train.csv, eval: val.csv}}\n"
        f"train: {{max_steps: {steps}, schedule_steps: {steps}, optimizer: {{lr: 0.003}}}}\nrun: {{model_dir: run}}"
    )
    return "job.yaml"


def ran(cli, *arguments):
    code, output, error = cli(*arguments)
    assert code == 0, error
    return output, error


def test_classes_are_learnt_from_the_column_of_free_text(cli, run):
    assert "From body, it learns colour" in ran(cli, "train", job())[1]
    assert results(run)[-1]["metrics"]["accuracy"] == 1
    Path("new.txt").write_text("it is the snow\n\nsky is\n")
    predicted = json.loads(ran(cli, "predict", run, "new.txt", "--json")[0])["predictions"]
    assert [(row["input"], row["classes"]) for row in predicted] == [("it is the snow", "white"), ("sky is", "blue")]
    assert ran(cli, "predict", run, "val.csv", "--keys", "id,colour")[0].split()[:2] == [
        "id,colour",
        f"r0,{next(rows(40, 40))['colour']}",
    ]
    task = TextClassification(**TextClassification.infer({"model": published("bert"), "label": "colour"}, "train.csv"))
    assert [row["classes"] for row in mp.Estimator(task, model_dir=run).predict(lambda: ["grass is it"])] == ["green"]
    ran(cli, "export", run, "--format", "hf", "--output", "hf")
    (theirs,) = transformers.pipeline("text-classification", "hf", device="cpu")("it is the snow")
    assert theirs == {"label": "white", "score": pytest.approx(max(predicted[0]["probabilities"]), abs=1e-5)}


def test_the_scores_are_scikit_learns(cli, run):
    metrics = pytest.importorskip("sklearn.metrics")
    ran(cli, "train", job(steps=7))
    (result,), truth = results(run), [row["colour"] for row in rows(40, 40)]
    predicted = [row["classes"] for row in json.loads(ran(cli, "predict", run, "val.csv", "--json")[0])["predictions"]]
    assert result["metrics"]["accuracy"] == pytest.approx(metrics.accuracy_score(truth, predicted)) != 1
    assert result["metrics"]["macro_f1"] == pytest.approx(metrics.f1_score(truth, predicted, average="macro"))
    assert result["details"]["confusion"]["counts"] == metrics.confusion_matrix(truth, predicted).tolist()
    assert result["intervals"].keys() >= {"accuracy", "macro_f1"}


def test_a_number_is_learnt_and_exported_in_its_own_units(cli, run):
    ran(cli, "train", job("label: price, objective: regression", 100))
    assert mp.best(run).metrics["r2"] > 0.95
    ran(cli, "export", run, "--format", "hf", "--output", "hf")
    model = transformers.AutoModelForSequenceClassification.from_pretrained("hf")
    inputs = transformers.AutoTokenizer.from_pretrained("hf")("it is the snow", return_tensors="pt")
    assert model(**inputs).logits.item() == pytest.approx(7000, abs=300)


@pytest.mark.parametrize("more", ["text: [body, shop]", "lora: {rank: 2}"])
def test_it_resumes_exactly_from_the_published_encoder(cli, run, other, more):
    ran(cli, "train", job(f"label: colour, {more}", 9), "--model-dir", other)
    ran(cli, "train", "job.yaml", "-o", "train.max_steps=4")
    assert "changed" not in ran(cli, "train", run / "resolved.yaml", "-o", "train.max_steps=9")[1]
    assert final(run) == final(other)
    base = transformers.AutoModel.from_pretrained(published("bert")).embeddings.word_embeddings.weight
    assert torch.equal(mp.load(run).get_input_embeddings().weight[-1], base[-1])
    ran(cli, "export", run, "--format", "peft" if "lora" in more else "hf")


def test_long_texts_are_counted(cli):
    assert (
        "texts of train.csv are cut to task.context, 6 tokens"
        in ran(cli, "train", job("label: colour, context: 6", 1))[1]
    )


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ("label: color", "Did you mean colour?"),
        ("label: colour, text: bdy", "Did you mean body?"),
        ("label: body", "task.text is required, since train.csv has several columns of text"),
        ("label: colour, context: 41", "task.context must be at most 40"),
        ("text: body", "task.label is required"),
    ],
)
def test_bad_settings_are_named(cli, run, task, message):
    code, _, error = cli("train", job(task))
    assert code == 2 and message in error and not run.exists()


@pytest.mark.slow
def test_onnx_takes_any_length(cli, run):
    runtime = pytest.importorskip("onnxruntime")
    ran(cli, "train", job(steps=5))
    ran(cli, "export", run, "--format", "onnx,hf", "--output", "served")
    tokenizer, session = (
        transformers.AutoTokenizer.from_pretrained("served"),
        runtime.InferenceSession("served/model.onnx"),
    )
    for texts in (["sky"], ["it is " * 9, "snow", "the grass"]):
        inputs = tokenizer(texts, padding=True, return_tensors="pt", return_token_type_ids=False)
        (logits,) = session.run(["logits"], {name: item.numpy() for name, item in inputs.items()})
        torch.testing.assert_close(torch.from_numpy(logits), mp.load(run)(**inputs).logits, atol=1e-4, rtol=0)


def test_the_pooling_layer_starts_as_the_identity(cli):
    job()
    for lora in (None, {}):
        given = {"model": published("bert"), "label": "colour", "lora": lora}
        task = TextClassification(**TextClassification.infer(given, "train.csv"))
        task.initialize(model := task.build_model())
        assert torch.equal(weight := model.bert.pooler.dense.weight, torch.eye(32)) and weight.requires_grad


@pytest.mark.parametrize("lora", ["null", "{rank: 2}"])
@pytest.mark.parametrize("kind", ["Bert", "DistilBert", "Roberta"])
def test_only_the_output_layer_gets_the_higher_rate_and_an_adapter_holds_all_that_is_new(cli, run, kind, lora):
    shape = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 304, "pad_token_id": 0}
    config = getattr(transformers, f"{kind}Config")(**shape)
    transformers.AutoModelForMaskedLM.from_config(config).save_pretrained("own")
    transformers.AutoTokenizer.from_pretrained(published("bert")).save_pretrained("own")
    ran(cli, "train", job(f"label: price, objective: regression, context: 40, lora: {lora}", 1), "-o", "task.model=own")
    given = {"model": "own", "label": "price", "objective": "regression", "lora": None if lora == "null" else {}}
    task = TextClassification(**TextClassification.infer(given, "train.csv"))
    _, output = task.build_optimizer(task.build_model()).param_groups
    assert [item.shape for item in output["params"] if item.requires_grad] == [(1, 32), (1,)]
    assert results(run)[0]["metrics"]["prediction/mean"] == pytest.approx(6000, rel=0.25)
    ran(cli, "export", run, "--format", "hf" if lora == "null" else "peft", "--output", "out")


def test_json_lines_are_a_table_and_name_their_lines(cli, run, other):
    ran(cli, "train", job(steps=2), "--model-dir", other)
    Path("root").mkdir()
    for name, count in (("train", 200), ("val", 40)):
        write_records(f"root/{name}.jsonl", rows(count, count))
    ran(cli, "train", "job.yaml", "-o", "data.train=root", "-o", "data.eval=root")
    assert final(run) == final(other)
    Path("root/val.jsonl").write_text('{"body": "sky", "colour": "blue"}\n\n["snow", "white"]\n')
    assert (
        "val.jsonl, line 3, must be a JSON object" in cli("evaluate", run, "--data", "root/val.jsonl", "--name", "x")[2]
    )
    Path("root/val.jsonl").write_text('{"body": "sky", "colour": "blue"}\n\n{"body": "sky", "colour": "red"}\n')
    assert "val.jsonl, line 3" in cli("evaluate", run, "--data", "root/val.jsonl", "--name", "x")[2]
