"""The campaign's size and seed, the job that it attacks, and what must hold whatever happens to that job."""

import contextlib
import dataclasses
import json
import math
import os
import random
from pathlib import Path
from unittest import mock

import psutil
import torch
import torch.nn.functional as F
import xxhash
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from torch.utils.data import DataLoader

import milepost as mp
from milepost.run.cache import refresh
from milepost.run.leases import Leases
from milepost.storage.opening import open_files

from loop_shapes import score, seeded
from support import Augmented, Noisy, Tuned, estimator, eval_data, train, wait_until

SEED = int(os.environ.get("MILEPOST_FAULTS_SEED", 0))
SIZE = float(os.environ.get("MILEPOST_FAULTS_SIZE", 1))
SAVE_STEPS = 4


def scaled(count):
    return math.ceil(count * SIZE)


def sample(items, chance: random.Random):
    """All of them at full size."""
    return chance.sample(items, min(scaled(len(items)), len(items)))


@dataclasses.dataclass(frozen=True)
class Job:
    """It has every kind of state that a resume could lose, keeps two checkpoints, and exports the best."""

    steps: int
    when: str = "inline"
    distribute: str = "ddp"
    workers: int = 0
    keep: int | None = 2
    max_backlog: int | None = None
    long: bool = False
    """Whether the store treats it as it would a run with thousands of checkpoints."""
    frozen: bool = False
    """Whether its checkpoints share frozen tensors."""

    def task(self):
        return Tuned() if self.frozen else Noisy()

    def evaluation(self, hooks=()):
        # Three deaths in a row on one checkpoint would be taken for that checkpoint's doing.
        settings = {"when": self.when, "max_backlog": self.max_backlog, "max_attempts": 1000}
        return mp.EvalSpec(eval_data(), hooks=hooks, exporters=mp.BestExporter(), **settings)

    def _length(self):
        return mock.patch.object(refresh, "NAMES_PER_LOOK", 0 if self.long else refresh.NAMES_PER_LOOK)

    def train(self, path, hooks=(), eval_hooks=()):
        config = {"save_checkpoints_steps": SAVE_STEPS, "save_summary_steps": 1, "keep_checkpoint_max": self.keep}
        with self._length():
            train(
                path,
                self.task(),
                self.steps,
                self.evaluation(eval_hooks),
                lambda: mp.Batches(Augmented(), 6, shuffle=True, drop_last=True, workers=self.workers),
                config
                | {"train_distribute": self.distribute, "join_timeout_secs": 20, "save_frozen_once": self.frozen},
                hooks=hooks,
                ema_decay=0.9,
            )

    def evaluate(self, path, hooks=(), follow=True, **settings):
        with self._length():
            mp.evaluate_run(estimator(path, self.task()), self.evaluation(hooks), follow=follow, **settings)


class OwnLoop(Job):
    """The same from a user's loop: epochs of six updates, each from two batches, and a rate for each epoch."""

    def evaluation(self, hooks=()):
        return dataclasses.replace(super().evaluation(hooks), input_fn=None, score=score)

    def train(self, path, hooks=(), eval_hooks=()):
        """Of each hook it calls `before_step`."""
        model, data = seeded(), DataLoader(Augmented(36), 3, shuffle=True, num_workers=self.workers)
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        state = {"optimizer": optimizer, "scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)}
        config = mp.RunConfig(
            path, save_checkpoints_steps=SAVE_STEPS, save_summary_steps=1, keep_checkpoint_max=self.keep
        )
        with self._length(), mp.Session(config, model, state=state, evaluate=self.evaluation(eval_hooks)) as session:
            for _ in session.epochs(self.steps // 6):
                optimizer.param_groups[0]["weight_decay"] += random.random() / 1000
                for x, y in session.batches(data):
                    for hook in hooks:
                        hook.before_step(None)
                    (loss := F.cross_entropy(model(x), y)).backward()
                    session.log(loss=loss)
                    if session.index % 2:
                        optimizer.step()
                        optimizer.zero_grad()
                state["scheduler"].step()


def committed(folder):
    return sorted(int(file.parent.name) for file in Path(folder).glob("*/manifest.json"))


def result_files(path):
    return sorted(Path(path).glob("results/eval/*.result.json"))


def leftovers(path):
    """What the dead were in the middle of."""
    found = set()
    for work, claim in {"an evaluation": "score", "an export": "export", "a clean-up": "clean-up"}.items():
        found |= {(work, file.name) for file in path.glob(f"leases/{claim}.*")}
    if Leases(open_files(path)).holder("trainer") is None and not list(path.glob("leases/clean-up.*")):
        drafts = [folder for folder in path.glob("checkpoints/*") if not (folder / "manifest.json").exists()]
        found |= {("a save", folder.stat().st_mtime_ns) for folder in drafts}
    return found


def _check_whole(folder):
    with contextlib.suppress(FileNotFoundError):  # A process that is still at work may be deleting it.
        manifest = (folder / "manifest.json").read_bytes()
        for name, entry in json.loads(manifest).get("frozen", {}).items():
            run = next(parent for parent in folder.parents if (parent / "run.json").exists())
            assert (run / "frozen_tensors" / name).exists(), f"{folder} is committed, and its base is missing"
            assert xxhash.xxh3_128_hexdigest((run / "frozen_tensors" / name).read_bytes()) == entry["xxh3_128"]
        for name, entry in json.loads(manifest)["files"].items():
            try:
                found = xxhash.xxh3_128_hexdigest((folder / name).read_bytes())
            except FileNotFoundError:
                found = None
            assert found == entry["xxh3_128"] or (folder / "manifest.json").read_bytes() != manifest, (
                f"{folder} is committed, and its {name} is {'changed' if found else 'missing'}"
            )


def _summary(path):
    results = [json.loads(file.read_bytes()) for file in result_files(path)]
    last = path / "checkpoints" / str(committed(path / "checkpoints")[-1])
    events = [event for file in sorted(path.glob("train/*")) for event in LegacyEventFileLoader(str(file)).Load()]
    return {
        "ending": json.loads((path / "ended.json").read_bytes())["step"],
        "results": sorted(((item["step"], item["checkpoint"], item["metrics"]) for item in results), key=str),
        "checkpoints": sorted(os.listdir(path / "checkpoints")),
        "weights": {file.name: file.read_bytes() for file in (*last.glob("model*"), *last.glob("ema*"))},
        "exports": {file.parent.name: file.read_bytes() for file in path.glob("export/best/*/model.safetensors")},
        "losses": [(at.step, item.simple_value) for at in events for item in at.summary.value if item.tag == "loss"],
    }


class Audit:
    """Reads the run's files itself, so that a fault in the store cannot hide from it."""

    def __init__(self, path):
        self._path, self._steps, self._results = path, set(), {}

    def check(self):
        """What must be true at every moment."""
        path, steps = self._path, committed(self._path / "checkpoints")
        for manifest in (*path.glob("checkpoints/*/manifest.json"), *path.glob("export/*/*/manifest.json")):
            _check_whole(manifest.parent)
        results = {file.name: file.read_bytes() for file in result_files(path)}
        scored = [json.loads(data)["step"] for data in results.values()]
        assert len(scored) == len(set(scored)), f"a checkpoint has two results: {sorted(results)}"
        assert self._results.items() <= results.items(), "a result was removed or changed"
        assert max(steps, default=0) >= max(self._steps, default=0), "the newest checkpoint was lost"
        self._steps |= set(steps)
        assert not (lost := self._steps - {*steps, *scored}), f"checkpoints {lost} were deleted without a result"
        self._results = results

    def check_equals(self, unbroken, woken=False):
        """What must be true at the end. A trainer that has `woken` may leave a draft, and some steps logged twice."""
        self.check()
        ours, theirs = _summary(self._path), _summary(unbroken)
        assert all(theirs.values()) and len(theirs["results"]) == theirs["ending"] // SAVE_STEPS
        if woken:
            ours["checkpoints"] = sorted(map(str, committed(self._path / "checkpoints")))
            ours["losses"] = sorted(set(ours["losses"]))
        for part in theirs:
            assert ours[part] == theirs[part], f"the {part} are not those of the unbroken run"


def await_freeze(process):
    """Or its end."""
    with contextlib.suppress(psutil.NoSuchProcess):
        wait_until(lambda: not process.alive or psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)


def check_clear_error(process):
    output = process.output
    assert "error: " in output and "Traceback" not in output, output


def family(folder):
    """The live processes that have a log in `folder` as their standard error. A child inherits it, even an orphan."""
    found = []
    for pid in psutil.pids():
        with contextlib.suppress(OSError):
            if Path(os.readlink(f"/proc/{pid}/fd/2")).parent == folder:
                found.append(pid)
    return found


def check_no_orphans(folder):
    try:
        wait_until(lambda: not family(folder))
    except AssertionError:
        orphans = [psutil.Process(pid) for pid in family(folder)]
        described = [(orphan.pid, orphan.cmdline()) for orphan in orphans]
        for orphan in orphans:
            orphan.kill()
        raise AssertionError(f"processes outlived their job: {described}") from None
