"""Runs written straight through the store, with whatever contents a test of their readers needs."""

from milepost.run import checkpoints
from milepost.run.directory import Run
from milepost.run.logs.events import EventLog
from milepost.run.records import Result
from milepost.run.rules import Declaration, Goal, Retention


class MadeRun(Run):
    def __init__(self, location, name="val", metric="accuracy", **header):
        super().__init__(location)
        self.name = name
        self.write_header(declared={name: Declaration(best=Goal(metric, "max"))}, retention=Retention(), **header)
        self.records.make_current(name, "digest")

    def save(self, step, folder="checkpoints", files=("model.safetensors",)):
        contents = {file: [b"weights"] for file in files}
        checkpoints.commit(self.store, f"{folder}/{step}", contents, step=step, fingerprints={"raw": f"weights{step}"})

    def record(self, kind, step, **fields):
        self.records.add(kind(name=self.name, step=step, checkpoint=f"weights{step}", **{"digest": "digest", **fields}))

    def score(self, step, metrics, **fields):
        fields = {"examples": 100, "checks": ("checksums", "fingerprint", "probe"), **fields}
        self.record(Result, step, metrics=metrics, fingerprint=f"weights{step}", **fields)

    def log(self, values_by_step, folder="train"):
        events = EventLog(self.store, folder)
        for step, values in values_by_step.items():
            events.scalars(step, values)
        events.flush()
        return events
