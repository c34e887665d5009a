"""`TF_CONFIG`, in the dialects that Estimator, Kubeflow and Vertex AI write."""

import json
import re
from typing import Any

from milepost.errors import ConfigError, did_you_mean
from milepost.runtime.distributed.placement import LOOPBACK, Address, Placement

_JOBS = ("chief", "master", "worker", "ps", "evaluator")
_ADDRESS = re.compile(r"(?:grpc://)?(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]+)):(\d{1,5})")


def _wrong(field: str, problem: str) -> ConfigError:
    return ConfigError(f"TF_CONFIG: {field} {problem}".rstrip())


def from_tf_config(text: str) -> Placement | None:
    """None where it describes no cluster."""
    try:
        config = json.loads(text) if text.strip() else {}
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"TF_CONFIG is not JSON: {error}") from None
    if not isinstance(config, dict):
        raise ConfigError(f"TF_CONFIG must be a JSON object with `cluster` and `task`, not {text!r:.60}")
    if "sparseCluster" in config and not config.get("cluster"):
        raise _wrong("sparseCluster", "leaves out the chief, whom every role needs. Turn enableDynamicWorker off.")
    if not isinstance(model_dir := config.get("model_dir") or None, str | None):
        raise _wrong("model_dir", f"must be text, not {model_dir!r:.60}")
    jobs, task = _jobs(_mapping(config, "cluster")), _mapping(config, "task")
    if not jobs and task.get("type") in (None, "chief", "master", "worker") and not task.get("index"):
        return Placement(model_dir=model_dir) if model_dir else None
    kind, index = _task(task, jobs)
    trainers = [(job, at, address) for job in _JOBS[:3] for at, address in enumerate(jobs.get(job, ()))]
    if not trainers and kind != "evaluator":
        raise _wrong("cluster", "has no chief and no worker, so nobody would train")
    names = tuple(f"{job}{f' {at}' * (job == 'worker')} ({address})" for job, at, address in trainers)
    host = None if kind == "evaluator" else jobs[kind][index].host
    beside = [(job, at) for job, at, address in trainers if _machine(address.host) == _machine(host)]
    trains = kind not in ("ps", "evaluator")
    return Placement(
        source="TF_CONFIG",
        role="trainer" if trains else kind,
        index=[item[:2] for item in trainers].index((kind, index)) if trains else index,
        trainers=names,
        chief=trainers[0][2] if trainers else None,
        servers=tuple(jobs.get("ps", ())),
        host=host,
        local_index=beside.index((kind, index)) if trains else 0,
        local_count=max(len(beside), 1),
        evaluator="listed" if "evaluator" in jobs else "possible",
        model_dir=model_dir,
    )


def _machine(host: str | None) -> str | None:
    return "localhost" if host in LOOPBACK or str(host).startswith("127.") else host


def _mapping(config: dict[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(value := config.get(key), dict | None):
        raise _wrong(key, f"must be a JSON object, not {value!r:.60}")
    return value or {}


def _jobs(cluster: dict[str, Any]) -> dict[str, list[Address]]:
    jobs: dict[str, list[Address]] = {}
    seen: dict[Address, str] = {}
    for job, listed in cluster.items():
        if job not in _JOBS:
            raise _wrong(f"cluster.{job:.60}", f"is no role. {did_you_mean(job, _JOBS)}")
        if isinstance(listed, dict) and set(listed) == set(map(str, range(len(listed)))):
            listed = [listed[str(index)] for index in range(len(listed))]
        if not isinstance(listed, list):
            raise _wrong(f"cluster.{job}", f'must be a list of "host:port", not {listed!r:.60}')
        for index, text in enumerate(listed):
            field = f"cluster.{job}[{index}]"
            if job == "evaluator":  # Nobody connects to it, so its address may be anything.
                address = Address(field, 0)
            elif (match := _ADDRESS.fullmatch(str(text).strip())) and 0 < int(match[3]) < 2**16:
                address = Address(match[1] or match[2], int(match[3]))
            else:
                raise _wrong(field, f'must be "host:port", not {text!r:.60}')
            if seen.setdefault(address, field) != field:
                raise _wrong(field, f"is {address}, and so is {seen[address]}")
            jobs.setdefault(job, []).append(address)
    if (chiefs := len(jobs.get("chief", ())) + len(jobs.get("master", ()))) > 1:
        fields = " and ".join(f"cluster.{job}" for job in ("chief", "master") if job in jobs)
        raise _wrong(fields, f"must name one chief, not {chiefs}")
    return jobs


def _task(task: dict[str, Any], jobs: dict[str, list[Address]]) -> tuple[Any, int]:
    kind, index = task.get("type"), task.get("index", 0)
    if not isinstance(kind, str) or kind not in _JOBS:
        found = "is required" if kind is None else f"cannot be {kind!r:.60}"
        raise _wrong("task.type", f"{found}. {did_you_mean(str(kind), _JOBS)}")
    if kind not in jobs and kind != "evaluator":
        raise _wrong("task.type", f"is {kind}, and there is no cluster.{kind}")
    if "index" not in task and len(jobs.get(kind, ())) > 1:
        raise _wrong("task.index", f"is required, since cluster.{kind} has several")
    index = int(index) if isinstance(index, str) and re.fullmatch(r"\d{1,9}", index) else index
    if type(index) is not int or index < 0:
        raise _wrong("task.index", f"must be a whole number from 0, not {index!r:.60}")
    if kind != "evaluator" and index >= len(jobs[kind]):
        raise _wrong("task.index", f"is {index}, and cluster.{kind} ends at index {len(jobs[kind]) - 1}")
    return kind, index
