"""A long run is followed one change at a time. The answers are those of a fresh listing, at a short run's cost."""

import collections
import contextlib
import gc
import io
import math
import random
import shutil
import sys
import types

import pytest

import milepost as mp
from milepost.evaluate.evaluator import Evaluator
from milepost.evaluate.follow import follow
from milepost.export import publish
from milepost.run import checkpoints, journal
from milepost.run.cache import refresh
from milepost.run.directory import Run
from milepost.run.ledger import Ending
from milepost.run.records import Exported, Failure, Result, Skip
from milepost.run.rules import Declaration, EarlyStopping, KeepBest, Retention
from milepost.storage.files import Files

from support import StillClock, estimator, eval_data, on_disk, results, scored, train, wait_until

STATES = ("waiting", "deferred", "scored", "skipped", "failed")


class Killed(BaseException):
    pass


class Memory(Files):
    """Counts its requests and the names that it lists. Its user dies when `life` changes have been made."""

    root = "memory:"

    def __init__(self):
        self.files, self.cost, self.life, self.refused = {}, collections.Counter(), math.inf, None

    def _change(self, name):
        self.cost["requests"] += 1
        self.life -= 1
        if self.life < 0:
            raise Killed
        if self.refused and name.startswith(self.refused):
            raise PermissionError(name)

    def open(self, name):
        self.cost["requests"] += 1
        if name not in self.files:
            raise FileNotFoundError(name)
        return io.BytesIO(self.files[name])

    def _under(self, folder, depth=None):
        profile, prefix = sys.getprofile(), f"{folder}/".lstrip("/")
        sys.setprofile(None)  # This is the store's own work.
        paths = (name[len(prefix) :].split("/") for name in self.files if name.startswith(prefix))
        found = sorted({"/".join(path[:depth]) for path in paths})
        sys.setprofile(profile)
        return found

    def list(self, folder=""):
        names = self._under(folder, 1)
        self.cost.update(requests=1, listed=len(names))
        return names

    def write(self, name, chunks):
        self.replace(name, b"".join(chunks))

    def create(self, name, data, durable=True):
        if fresh := name not in self.files:
            self.replace(name, data)
        return fresh

    def replace(self, name, data, durable=True):
        self._change(name)
        self.files[name] = data

    def append(self, name, data):
        raise NotImplementedError

    def remove(self, name):
        self._change(name)
        self.files.pop(name, None)

    def remove_folder(self, folder):
        for name in self._under(folder):
            self.remove(f"{folder}/{name}")


def save(run, step, weights="w"):
    facts = {"step": step, "fingerprints": {"raw": f"{weights}{step}"}, "elapsed": step * 700.0}
    draft = checkpoints.Draft(run.store, run.checkpoints.folder_of(step), journal=run.journal)
    return draft.seal(draft.write({"model": [b"weights"]}), **facts)


def key(checkpoint, name="a", digest="one"):
    return {"name": name, "step": checkpoint.step, "checkpoint": checkpoint.fingerprint, "digest": digest}


def result(checkpoint, loss, *which, **facts):
    return Result(
        **key(checkpoint, *which), metrics={"loss": loss}, examples=1, fingerprint=checkpoint.fingerprint, **facts
    )


class Story:
    """Three processes that do anything to a run, in a seeded order."""

    def __init__(self, seed):
        self.random, self.store, self.step, self.clock = random.Random(seed), Memory(), 0, StillClock()
        self.processes = [self.process() for _ in range(3)]
        self.exporters = [mp.BestExporter(exports_to_keep=2), mp.LatestExporter(), mp.FinalExporter()]
        self.declare(self.processes[0])
        for name in "ab":
            self.processes[0].records.make_current(name, "one")

    def process(self):
        return Run(self.store, self.clock)

    def pick(self, *options):
        return self.random.choice(options)

    def declare(self, run):
        stop = EarlyStopping(patience=self.pick(2, 4, 99))
        declared = {
            "a": Declaration(exporters=["x"], keep_best=KeepBest(count=self.pick(1, 2)), early_stopping=stop),
            "b": Declaration(until=self.pick(None, self.step, self.step)),
        }
        periods = {"every_steps": self.pick(None, None, 7), "every_hours": self.pick(None, None, 2.0)}
        run.write_header(declared=declared, retention=Retention(newest=self.pick(None, 1, 2, 2, 4), **periods))

    def save(self, run):
        self.step += self.pick(1, 1, 2)
        save(run, self.step)

    def record(self, run):
        name, ledger = self.pick(*"aaabc"), self.process().ledger()
        steps = self.pick(*[ledger.steps(name, "waiting", "deferred")] * 3, list(ledger.checkpoints))
        if not steps:
            return
        checkpoint = ledger.checkpoints[self.pick(steps[0], self.pick(*steps))]
        digest = self.pick(*[run.records.current(name) or "one"] * 5, "one", "two")
        standing = self.process().ledger({name: digest}).statuses[name][checkpoint.step]
        failure = {"attempt": len(standing.failures) + 1, "cause": "error", "message": ""}
        loss, mismatch = self.pick(math.nan, *range(9)), self.pick(*[None] * 9, "differs")
        run.records.add(
            self.pick(
                *[result(checkpoint, loss, name, digest, mismatch=mismatch)] * 6,
                Skip(**key(checkpoint, name, "any"), reason=""),
                Failure(**key(checkpoint, name, digest), **failure, then=self.pick("retry", "defer", "give up")),
            )
        )

    def export(self, run):
        ledger = self.process().ledger()
        for step in ledger.unexported("a", ["x"]):
            run.records.add(Exported(**key(ledger.checkpoints[step], "a", run.records.current("a")), exporters=("x",)))

    def train_again(self, run):
        if last := list(self.process().checkpoints.all().values())[-1:]:
            self.store.life = math.inf
            run.withdraw(last[0])
            for other in self.processes:  # Training takes time, in which all see that the old one is gone.
                with other.look():
                    pass
            save(run, last[0].step, f"again{self.random.randrange(10**6)}-")

    def change_data(self, run):
        run.records.make_current("a", self.pick("one", "two"))

    def end(self, run):
        run.reopen() if run.ending() else run.end(Ending(step=self.step, reason="max_steps"))

    def restart(self, run):
        self.processes[self.processes.index(run)] = self.process()

    def act(self):
        usual = [self.save] * 12 + [self.record] * 24 + [self.export] * 8
        action = self.pick(*usual, self.train_again, self.change_data, self.end, self.restart, self.declare)
        self.store.life = self.pick(*[math.inf] * 20, 0, 1, 2, 3)
        with contextlib.suppress(Killed):
            action(self.pick(*self.processes))
        self.store.life = math.inf

    def meddle(self):
        """What a person may do by hand, or a store that takes no notes."""
        self.store.refused = self.pick(None, None, journal.FOLDER)
        folder = self.pick("checkpoints", "results", journal.FOLDER)
        if names := [name for name in self.store.files if name.startswith(folder) and "current" not in name]:
            name = self.pick(*names[-8:])
            if self.pick(True, False):
                del self.store.files[name]
            else:
                self.store.files[name] = b"{"

    def answers(self, ledger):
        found = [list(ledger.checkpoints.items()), ledger.newest(), ledger.deletable(), ledger.stop_verdict(self.step)]
        for name, statuses in ledger.statuses.items():
            found += [name, list(statuses.items()), [ledger.steps(name, state) for state in STATES]]
            found += [ledger.settled(name), ledger.settled(name, after=self.step - 5), ledger.last_settled(name)]
            found += [ledger.unexported(name, ["x"]), sorted(item.file() for item in ledger.superseded[name])]
            found += [publish._selected(ledger, name, exporter, range(0, 999, 2)) for exporter in self.exporters]
        return found


@pytest.fixture
def rarely_listed(monkeypatch):
    monkeypatch.setattr(refresh, "NAMES_PER_LOOK", 0)
    monkeypatch.setattr(journal, "KEPT", 20)


def seeds(quick):
    return [*range(quick), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, 40))]


@pytest.mark.parametrize("seed", seeds(3))
def test_a_look_gives_the_answers_of_a_new_process_that_lists_everything(rarely_listed, seed):
    story = Story(seed)
    for _ in range(120):
        story.act()
        run, digests = story.pick(*story.processes), story.pick(None, None, {"a": "two", "b": "one"})
        plain = story.process().ledger(digests)
        with run.look(digests) as view:
            assert story.answers(view) == story.answers(plain)
        if digests is None and story.pick(True, False):
            run.clean_up()
            assert story.process().checkpoints.all().keys() == plain.checkpoints.keys() - set(plain.deletable())
    assert 0 < len(story.store.list(journal.FOLDER)) <= 2 * journal.KEPT


@pytest.mark.parametrize("seed", seeds(2))
def test_whatever_is_done_to_the_run_or_its_journal_nothing_wanted_is_deleted(rarely_listed, seed):
    story = Story(seed)
    for _ in range(150):
        story.act()
        if story.pick(True, False, False, False):
            story.meddle()
        plain, story.store.life = story.process().ledger(), story.pick(*[math.inf] * 9, 2, 3)
        with contextlib.suppress(Killed):
            story.pick(*story.processes).clean_up()
        story.store.life = math.inf
        story.clock.sleep(100)
        assert plain.checkpoints.keys() - story.process().checkpoints.all().keys() <= set(plain.deletable())


class Pair:
    """A trainer and an evaluator, on a run that already has `count` results."""

    name, exporters = "a", ("best", "latest")
    spec = types.SimpleNamespace(
        start_delay_secs=0, throttle_secs=0, latest_only=False, on_backlog="pause", max_attempts=1
    )

    def __init__(self, count, retention, backlog=False):
        self.store, self.step, self.scored = Memory(), count, []
        self.trainer, self.run, builder = (Run(self.store) for _ in range(3))
        rules = {"keep_best": KeepBest(), "early_stopping": EarlyStopping(patience=10**6)}
        builder.write_header(declared={"a": Declaration(exporters=list(self.exporters), **rules)}, retention=retention)
        builder.records.make_current("a", "one")
        builder.journal._note = lambda *_, **__: None
        for step in range(1, count + 1):
            checkpoint = save(builder, step)
            if not backlog:
                builder.records.add(result(checkpoint, 1 / step))
                builder.records.add(Exported(**key(checkpoint), exporters=self.exporters))
                if retention.newest and not retention.every_steps and step <= count - retention.newest:
                    del self.store.files[f"{checkpoint.folder}/manifest.json"]
                    del self.store.files[f"{checkpoint.folder}/model"]
        self._exporters = [mp.BestExporter(), mp.LatestExporter()]
        self.evaluator = Evaluator(self.run, [self], lambda: None)
        self.trainer.claim_training()
        self.run.poll_secs = 0

    def digest(self):
        return "one"

    def score(self, checkpoint):
        self.scored.append(checkpoint.step)
        self.run.records.add(found := result(checkpoint, 1 / checkpoint.step))
        return found

    def export(self, digest):
        if self.exporters:
            publish.publish(self.run, "a", digest, self._exporters, self)

    @contextlib.contextmanager
    def staged(self, source, request):
        """In place of a `ModelExporter`: exports without any file."""

        def commit(store, folder, found, fence):
            facts = {"step": source.step, "fingerprints": source.fingerprints, "evaluation_digest": found.digest}
            return checkpoints.commit(store, folder, {}, **facts)

        yield types.SimpleNamespace(commit=commit)

    def save(self):
        self.step += 1
        save(self.trainer, self.step)
        self.trainer.clean_up()
        with self.trainer.look() as ledger:
            assert ledger.stop_verdict(self.step) is None and len(ledger.settled("a", after=self.step - 3)) < 3

    def evaluate(self):
        self.evaluator.round([self])

    def poll(self):
        def interrupt():
            if next(polls):
                raise Killed

        polls = iter([False] * 4 + [True])
        with pytest.raises(Killed):
            follow(self.evaluator, 1, interrupt)

    def costs(self, *kinds):
        """Of each kind of work: requests, names listed and calls, both Python's and C's, once the run is loaded."""
        costs = {kind: collections.Counter() for kind in kinds}
        gc.collect()  # Or the finalizers of what earlier tests left would be counted.
        for turn in range(8):
            for kind in kinds:
                cost = self.store.cost = costs[kind] if turn >= 3 else collections.Counter()
                if turn >= 3:
                    sys.setprofile(lambda *_, cost=cost: cost.__setitem__("calls", cost["calls"] + 1))
                try:
                    getattr(self, kind)()
                finally:
                    sys.setprofile(None)
        return costs


@pytest.mark.parametrize(
    ("retention", "backlog"),
    [({}, False), ({"newest": 5}, False), ({"newest": 5, "every_steps": 1}, False), ({"newest": 5}, True)],
    ids=["all kept", "five kept", "all periodic", "all owed"],
)
def test_between_listings_only_a_deletion_costs_more_in_a_longer_run(monkeypatch, retention, backlog):
    """It lists the names of the records once, and reads no more of them."""
    monkeypatch.setattr(refresh, "NAMES_PER_LOOK", 0)
    kinds = ["save"] if backlog else ["save", "evaluate", "poll"]
    pairs = [Pair(count, Retention(**retention), backlog) for count in (20, 300)]
    short, long = (pair.costs(*kinds) for pair in pairs)
    for kind in kinds:
        deletions = 5 if kind == "save" and retention == {"newest": 5} and not backlog else 0
        more = deletions * 2 * (300 - 20)  # A result and a note of its export, for each step.
        assert long[kind]["requests"] == short[kind]["requests"]
        assert long[kind]["listed"] == short[kind]["listed"] + more
        assert long[kind]["calls"] < 1.03 * short[kind]["calls"] + 2 * more  # One call and its return, for each name.
    assert pairs[1].scored == ([] if backlog else list(range(301, 309)))
    assert backlog or max(pairs[1].run.exports("best").all()) == 308


@pytest.mark.parametrize("count", [100, 400])
def test_listings_cost_a_look_the_same_at_any_length_and_find_what_was_done_by_hand(count):
    pair = Pair(count, Retention())
    for _ in range(2):
        with pair.run.look():
            pass
    del pair.store.files["checkpoints/7/manifest.json"], pair.store.files["checkpoints/7/model"]
    pair.store.cost.clear()
    for _ in range(looks := 3 * count // refresh.NAMES_PER_LOOK + 1):
        with pair.run.look() as ledger:
            seen = 7 not in ledger.checkpoints
    assert seen and pair.store.cost["listed"] < 1.2 * refresh.NAMES_PER_LOOK * looks


@pytest.mark.parametrize(
    ("lost", "kept"),
    [
        ("nothing", [10, 12, 15, 16]),
        ("checkpoints/16/", [10, 12, 14, 15]),
        ("checkpoints/10/", [11, 12, 15, 16]),
        ("results/a/12.w12.one.result", [10, 12, 13, 15, 16]),
        ("results/a/14.w14.one.exported", [10, 12, 14, 15, 16]),
    ],
)
def test_no_deletion_rests_on_a_file_that_was_removed_by_hand(rarely_listed, lost, kept):
    """Step 10 is the first of its period, 12 the best and 13 the next best, and 15 and 16 are the newest."""
    run = Run(store := Memory())
    declared = {"a": Declaration(exporters=["x"], keep_best=KeepBest())}
    run.write_header(declared=declared, retention=Retention(newest=2, every_steps=10))
    run.records.make_current("a", "one")
    for step in range(10, 17):
        run.records.add(result(checkpoint := save(run, step), {12: 0, 13: 1}.get(step, 2)))
        run.records.add(Exported(**key(checkpoint), exporters=("x",)))
        with run.look():
            pass
    store.files = {name: data for name, data in store.files.items() if not name.startswith(lost)}
    with run.look() as stale:
        assert stale.deletable() == [11, 13, 14]
    run.clean_up()
    assert list(Run(store).checkpoints.all()) == kept


def followed(retention, steps, **declared):
    """A run whose process has read all these checkpoints, and will not list it again by itself."""
    run = Run(Memory())
    run.write_header(declared=declared, retention=retention)
    run.records.make_current("a", "one")
    saved = {step: save(run, step) for step in steps}
    for _ in range(2):
        with run.look():
            pass
    return run, saved


def test_a_manifest_that_was_damaged_since_it_was_read_takes_no_place_among_the_newest(rarely_listed):
    run, _ = followed(Retention(newest=40), range(1, 43))
    run.store.files["checkpoints/30/manifest.json"] = b"{"
    run.clean_up()
    assert list(Run(run.store).checkpoints.all()) == list(range(2, 43))


def test_a_folder_that_has_lost_its_manifest_is_not_the_first_of_its_period(rarely_listed):
    run, _ = followed(Retention(newest=40, every_steps=100), range(100, 143))
    del run.store.files["checkpoints/100/manifest.json"]
    run.clean_up()
    assert 101 in Run(run.store).checkpoints.all()


def test_the_best_on_other_data_is_kept_though_its_result_has_no_note(rarely_listed):
    run, saved = followed(Retention(newest=1), [1, 2], a=Declaration(keep_best=KeepBest()))
    for step, checkpoint in saved.items():
        run.records.add(result(checkpoint, 1 / step))
    run.store.refused = journal.FOLDER
    Run(run.store).records.add(result(saved[1], 1.0, "a", "two"))
    run.store.refused = None
    run.clean_up()
    assert list(Run(run.store).checkpoints.all()) == [1, 2]


def test_a_retry_is_owed_though_its_failure_has_no_note_and_the_one_before_is_gone(rarely_listed):
    run, saved = followed(Retention(newest=1), [1, 2], a=Declaration())
    run.records.add(Skip(**key(saved[1], "a", "any"), reason="", created=1.0))
    run.store.refused = journal.FOLDER
    Run(run.store).records.add(Failure(**key(saved[1]), attempt=2, cause="error", message="", then="retry"))
    run.store.refused = None
    run.clean_up()
    assert list(Run(run.store).checkpoints.all()) == [1, 2]


def test_a_checkpoint_is_not_scored_again_for_want_of_a_note(rarely_listed):
    pair = Pair(3, Retention(), backlog=True)
    pair.exporters = ()
    for _ in range(2):
        with pair.evaluator.look() as ledger:
            second = ledger.checkpoints[2]
    pair.store.refused = journal.FOLDER
    Run(pair.store).records.add(result(second, 0.0))
    pair.store.refused = None
    pair.evaluate()
    assert pair.scored == [1, 3]


def test_a_run_that_cannot_be_listed_does_not_look_empty_and_is_listed_once_it_can_be(rarely_listed, monkeypatch):
    pair = Pair(3, Retention())
    for _ in range(2):
        with pair.run.look():
            pass
    save(pair.trainer, 4)
    pair.store.remove_folder(journal.FOLDER)
    listing = pair.store.list
    with monkeypatch.context() as patch:
        patch.setattr(pair.store, "list", lambda folder: open("/") if folder == "checkpoints" else listing(folder))  # noqa: SIM115
        with pytest.raises(IsADirectoryError), pair.run.look():
            pass
    with pair.run.look() as ledger:
        assert list(ledger.checkpoints) == [1, 2, 3, 4]


@pytest.mark.slow
def test_real_processes_follow_the_journal_though_one_is_killed_and_the_journal_removed(run, spawn):
    spec = mp.EvalSpec(eval_data(), when="external", exporters=mp.BestExporter(), max_backlog=8)
    config = {"keep_checkpoint_max": 2, "save_checkpoints_steps": 1}

    def evaluator():
        return spawn(lambda: mp.evaluate_run(estimator(run), spec, follow=True))

    first, second = evaluator(), evaluator()
    trainer = spawn(lambda: train(run, steps=120, evals=spec, config=config))
    wait_until(lambda: (run / "journal/30.json").exists())
    first.kill()
    wait_until(lambda: (run / "journal/80.json").exists())
    shutil.rmtree(run / "journal", ignore_errors=True)
    assert [process.wait() for process in (evaluator(), second, trainer)] == [0, 0, 0]
    best = min(results(run), key=lambda row: row["metrics"]["loss"])["step"]
    assert scored(run) == list(range(1, 121)) and on_disk(run) == [119, 120]
    assert mp.status(run)["exports"][-1]["step"] == best


def test_a_short_run_has_no_journal():
    pair = Pair(5, Retention(newest=5))
    for _ in range(3):
        pair.save()
    assert journal.FOLDER not in pair.store.list()
