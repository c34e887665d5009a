"""Saves, claims, records, exports, clean-ups and crashes in any order, against a model of what must then be true."""

import contextlib
import io

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from milepost.errors import StoreError
from milepost.run import checkpoints
from milepost.run.directory import Run, claim_name
from milepost.run.leases import LIFETIME_SECS
from milepost.run.records import Exported, Result
from milepost.run.rules import Declaration, Retention
from milepost.storage.files import Files

from support import StillClock


class Killed(BaseException):
    pass


class Fallible(Files):
    """A store in memory, whose user dies after a chosen number of changes: in mid-file, if that is where it is."""

    root = "fallible:"

    def __init__(self):
        self.files, self.life = {}, None

    def _change(self):
        if self.life is not None:
            self.life -= 1
            if self.life < 0:
                raise Killed

    def open(self, name):
        if name not in self.files:
            raise FileNotFoundError(name)
        return io.BytesIO(self.files[name])

    def list(self, folder=""):
        prefix = f"{folder}/".lstrip("/")
        return sorted({name.removeprefix(prefix).partition("/")[0] for name in self.files if name.startswith(prefix)})

    def write(self, name, chunks):
        self.replace(name, b"")
        for chunk in chunks:
            self.append(name, chunk)

    def create(self, name, data, durable=True):
        if fresh := name not in self.files:
            self.replace(name, data)
        return fresh

    def replace(self, name, data, durable=True):
        self._change()
        self.files[name] = data

    def append(self, name, data):
        self.replace(name, self.files.get(name, b"") + data)

    def remove(self, name):
        self._change()
        self.files.pop(name, None)

    def remove_folder(self, folder):
        for name in [name for name in self.files if name.startswith(f"{folder}/")]:
            self.remove(name)


NAMES = ("a", "b")
LIVES = st.none() | st.integers(0, 7)
WORKERS = st.integers(0, 2)


class Store(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.store, self.clock = Fallible(), StillClock()
        self.trainer, *self.workers = (self.process() for _ in range(4))
        declared = {"a": Declaration(exporters=["best"]), "b": Declaration()}
        self.trainer.write_header(declared=declared, retention=Retention(newest=1))
        for name in NAMES:
            self.trainer.records.make_current(name, "digest")
        self.committed, self.first, self.exported, self.claims, self.attempts = [], {}, set(), {}, 0

    def process(self):
        return Run(self.store, self.clock)

    @contextlib.contextmanager
    def dying_after(self, life):
        self.store.life = life
        with contextlib.suppress(Killed):
            yield
        self.store.life = None

    @rule(life=LIVES)
    def save(self, life):
        step = len(self.committed) + 1
        with self.dying_after(life):
            contents = {checkpoints.MODEL: [b"weights of ", b"%d" % step], "training.json": [b"state"]}
            checkpoints.commit(self.store, f"checkpoints/{step}", contents, step=step, fingerprints={"raw": f"f{step}"})
            self.committed.append(step)

    @rule(worker=WORKERS, name=st.sampled_from(NAMES), which=st.integers(0, 2), life=LIVES)
    def claim(self, worker, name, which, life):
        waiting = self.workers[worker].ledger().steps(name, "waiting")
        if waiting and worker not in self.claims:
            step = waiting[which % len(waiting)]
            with self.dying_after(life):
                if lease := self.workers[worker].leases.acquire(claim_name(name, step)):
                    self.claims[worker] = name, step, lease

    @precondition(lambda self: self.claims)
    @rule(which=WORKERS, life=LIVES)
    def record(self, which, life):
        """Even where the claim has expired meanwhile, and another worker has recorded the same."""
        worker = sorted(self.claims)[which % len(self.claims)]
        name, step, lease = self.claims.pop(worker)
        self.attempts += 1
        key = {"name": name, "step": step, "checkpoint": f"f{step}", "digest": "digest"}
        with self.dying_after(life):
            created = self.workers[worker].records.add(
                Result(**key, metrics={"n": self.attempts}, examples=1, fingerprint="f")
            )
            assert created == ((name, step) not in self.first)
            self.first.setdefault((name, step), self.attempts)
            lease.release()

    @rule(worker=WORKERS, life=LIVES)
    def export(self, worker, life):
        with self.dying_after(life):
            for step in self.workers[worker].ledger().unexported("a", ["best"]):
                key = {"name": "a", "step": step, "checkpoint": f"f{step}", "digest": "digest"}
                self.workers[worker].records.add(Exported(**key, exporters=("best",)))
                self.exported.add(step)

    @rule(worker=WORKERS, life=LIVES)
    def delete(self, worker, life):
        with self.dying_after(life), contextlib.suppress(StoreError):
            self.workers[worker].clean_up()

    @rule(worker=WORKERS)
    def crash(self, worker):
        self.claims.pop(worker, None)
        self.workers[worker] = self.process()

    @rule()
    def let_claims_expire(self):
        self.clock.sleep(LIFETIME_SECS)

    def needed(self):
        owed = {step for step in self.committed if step not in self.exported or ("b", step) not in self.first}
        return owed | set(self.committed[-1:])

    @invariant()
    def what_is_owed_is_there_and_what_is_there_is_whole(self):
        found = self.process().checkpoints.all()
        assert self.needed() <= set(found) <= set(self.committed)
        for step, checkpoint in found.items():
            assert checkpoint.read(checkpoints.MODEL) == b"weights of %d" % step
            checkpoint.verify()

    @invariant()
    def the_first_result_is_the_only_one(self):
        records = [record for name in NAMES for record in self.process().records.of(name) if isinstance(record, Result)]
        assert sorted(((item.name, item.step), item.metrics["n"]) for item in records) == sorted(self.first.items())

    @invariant()
    def no_claim_has_two_holders(self):
        held = [lease.name for *_, lease in self.claims.values() if lease.held()]
        assert len(held) == len(set(held))

    def teardown(self):
        self.let_claims_expire()
        self.process().tidy()
        assert set(self.process().checkpoints.all()) == self.needed()


Store.TestCase.settings = settings(
    max_examples=60, stateful_step_count=60, deadline=None, derandomize=True, database=None
)
TestStore = Store.TestCase
