"""Fine-tuning beside Hugging Face's Trainer: Banking77 to an accuracy of 0.90, its steps, and LoRA's steps on E2E.

It needs MILEPOST_DATA, with the files that examples/banking77.yaml and examples/e2e.yaml name. --only takes `race`,
`steps` or `lora`. Each run has a process of its own.
"""

import dataclasses
import functools
import multiprocessing
import os
import resource
import shutil
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import pandas as pd
import peft
import transformers

import milepost as mp
from milepost.config.load import load_experiment

from timing import HERE, arguments, duration, fresh, interleaved, report, scratch, show

BANKING, E2E = (HERE.parent / "examples" / name for name in ("banking77.yaml", "e2e.yaml"))
ENCODER, CHAT = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
GOAL, HALF_EPOCH = 0.90, 157
GROUPED = {"train_sampling_strategy": "group_by_length"}


def data(name):
    return f"{os.environ['MILEPOST_DATA']}/{name}"


class Clock(mp.Hook, transformers.TrainerCallback):
    """When each step began and ended, and when the goal was met, in either trainer."""

    def __init__(self):
        self.made, self.began, self.ended, self.reached = time.perf_counter(), [], [], None

    def before_step(self, *_, **__):
        self.began.append(time.perf_counter())

    def after_step(self, *_, **__):
        self.ended.append(time.perf_counter())

    on_step_begin, on_step_end = before_step, after_step

    def meets(self, accuracy):
        if accuracy >= GOAL and not self.reached:
            self.reached = {"time": time.perf_counter() - self.made, "Step": len(self.ended), "Accuracy": accuracy}
        return bool(self.reached)

    def on_result(self, ctx, result):
        if self.meets(result.metrics.get("accuracy", 0)):
            ctx.request_stop()

    def on_evaluate(self, args, state, control, metrics, **_):
        control.should_training_stop |= self.meets(metrics["eval_accuracy"])

    def steps(self):
        """The mean time for a step, with all that lies between them."""
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return {"time": (self.ended[-1] - self.began[0]) / len(self.ended), "Peak MB": round(peak / 1e6)}


def milepost(config, folder, *overrides):
    clock = Clock()
    experiment = load_experiment(config, overrides, model_dir=folder)
    estimator = mp.Estimator(experiment.task, experiment.config)
    spec = dataclasses.replace(experiment.train_spec, hooks=[clock])
    mp.train_and_evaluate(estimator, spec, experiment.eval_specs or None)
    return clock


def trainer(clock, folder, model, settings, **more):
    given = transformers.TrainingArguments(folder, weight_decay=0.01, use_cpu=True, report_to=[], **settings)
    transformers.Trainer(model, given, callbacks=[clock], **more).train()
    return clock


def trainer_on_banking(folder, path, **settings):
    """As the tutorial on text classification has it, but for the batch and a rate at which 77 classes are learnt."""
    clock, tokenizer = Clock(), transformers.AutoTokenizer.from_pretrained(ENCODER)
    tables = [pd.read_csv(file) for file in (path, data("banking77/test.csv"))]
    ids = {name: index for index, name in enumerate(sorted(set(tables[1].category)))}
    train, test = (
        [{**tokenizer(row.text, truncation=True), "label": ids[row.category]} for row in own.itertuples()]
        for own in tables
    )
    return trainer(
        clock,
        folder,
        transformers.AutoModelForSequenceClassification.from_pretrained(ENCODER, num_labels=len(ids)),
        {"learning_rate": 3e-4, "per_device_train_batch_size": 32, "per_device_eval_batch_size": 64, **settings},
        train_dataset=train,
        eval_dataset=test,
        data_collator=transformers.DataCollatorWithPadding(tokenizer),
        compute_metrics=lambda found: {"accuracy": (found.predictions.argmax(1) == found.label_ids).mean()},
    )


def chats(path):
    tokenizer, rows = transformers.AutoTokenizer.from_pretrained(CHAT), []
    for prompt, answer in pd.read_csv(path).itertuples(index=False):
        turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
        start = len(tokenizer.apply_chat_template(turns[:1], add_generation_prompt=True)["input_ids"])
        tokens = tokenizer.apply_chat_template(turns)["input_ids"]
        rows.append({"input_ids": tokens, "labels": [-100] * start + tokens[start:]})
    return tokenizer, rows


def trainer_with_lora(folder, path, **settings):
    tokenizer, rows = chats(path)
    base = transformers.AutoModelForCausalLM.from_pretrained(CHAT, dtype="float32")
    return trainer(
        Clock(),
        folder,
        peft.get_peft_model(base, peft.LoraConfig(r=8, lora_alpha=16, task_type="CAUSAL_LM")),
        {"learning_rate": 1e-3, "per_device_train_batch_size": 8, **settings},
        train_dataset=rows,
        data_collator=transformers.DataCollatorForSeq2Seq(tokenizer),
    )


def our_race(folder):
    return milepost(BANKING, folder, f"run.save_checkpoints_steps={HALF_EPOCH}").reached


def their_race(folder):
    settings = {"num_train_epochs": 3, "eval_strategy": "steps", "eval_steps": HALF_EPOCH, "save_steps": HALF_EPOCH}
    return trainer_on_banking(folder, data("banking77/train.csv"), **settings).reached


def one_epoch(config, folder, path, *more):
    alone = [f"data.train={path}", "data.eval=null", "data.eval_fraction=0", "train.max_epochs=1"]
    return milepost(config, folder, *alone, "train.max_steps=null", "run.save_checkpoints_steps=100000", *more)


def our_steps(config, folder, path):
    return one_epoch(config, folder, path).steps()


def their_steps(way, folder, path, **settings):
    return way(folder, path, num_train_epochs=1, save_strategy="no", **settings).steps()


def our_saves(folder, path):
    clock = one_epoch(E2E, folder, path, "run.save_checkpoints_steps=1")
    steps = [ended - began for began, ended in zip(clock.began, clock.ended, strict=True)]
    saves = [began - ended for ended, began in zip(clock.ended, clock.began[1:], strict=False)]
    return statistics.median(saves), statistics.median(steps)


def apart(way, folder):
    """What the process prints goes to the log."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), os.dup2, (2, 1)) as pool:
        found = pool.submit(way, place := fresh(folder)).result()
    shutil.rmtree(place, ignore_errors=True)
    return found


def compare(title, folder, ways, rounds, **derived):
    """`derived` has further columns, as functions of the time."""
    facts = {}

    def contender(name):
        if not (found := apart(ways[name], folder)):
            sys.exit(f"{name} has not reached {GOAL}")
        facts[name] = found | {key: of(found["time"]) for key, of in derived.items()}
        return facts[name].pop("time")

    times = interleaved({name: functools.partial(contender, name) for name in ways}, rounds, warm_up=0)
    columns = {key: {name: round(own[key], 4) for name, own in facts.items()} for key in facts["Milepost"]}
    report(f"{title} Rounds: {rounds}.", times, **columns)


def sample(folder, name, count):
    pd.read_csv(data(name)).sample(count, random_state=0).to_csv(path := f"{fresh(folder)}.csv", index=False)
    return path


def three_ways(config, theirs, path):
    return {
        "Milepost": functools.partial(our_steps, config, path=path),
        "Trainer": functools.partial(their_steps, theirs, path=path),
        "Trainer, grouped by length": functools.partial(their_steps, theirs, path=path, **GROUPED),
    }


if __name__ == "__main__":
    given = arguments(__doc__, only="", rounds=1)
    if given.only not in ("", "race", "steps", "lora") or "MILEPOST_DATA" not in os.environ:
        sys.exit(__doc__)
    rounds = 1 if given.quick else given.rounds
    with scratch(peers=True) as folder:
        if given.only in ("", "race") and not given.quick:
            compare(f"Banking77 to {GOAL}.", folder, {"Milepost": our_race, "Trainer": their_race}, 1)
        if given.only in ("", "steps"):
            path = sample(folder, "banking77/train.csv", 32 * (4 if given.quick else 50))
            compare("A step on Banking77.", folder, three_ways(BANKING, trainer_on_banking, path), rounds)
        if given.only in ("", "lora"):
            path = sample(folder, "e2e/devset.csv", 8 * (steps := 2 if given.quick else 20))
            tokens = sum(label >= 0 for row in chats(path)[1] for label in row["labels"]) / steps
            speed = {"Answer tokens a second": lambda seconds: round(tokens / seconds)}
            compare("A step of LoRA on E2E.", folder, three_ways(E2E, trainer_with_lora, path), rounds, **speed)
            save, step = apart(functools.partial(our_saves, path=sample(folder, "e2e/devset.csv", 64)), folder)
            show(f"A save blocks for {duration(save)}, which is {save / step:.2f} of a step.")
