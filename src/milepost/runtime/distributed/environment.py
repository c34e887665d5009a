"""A placement, as torchrun, Slurm or `TF_CONFIG` states it. Reading it connects to nothing."""

import os
import re
from collections.abc import Mapping

from milepost.errors import ConfigError
from milepost.runtime.distributed.placement import LOOPBACK, Address, Placement, rank_names
from milepost.runtime.distributed.tf_config import from_tf_config


def whole_number(environment: Mapping[str, str], name: str, low: int, high: int, default: int | None = None) -> int:
    if not (text := environment.get(name, "").strip()) and default is not None:
        return default
    if not re.fullmatch(r"\d{1,12}", text) or not low <= int(text) <= high:
        found = f"{text!r:.40}" if text else "not set"
        raise ConfigError(f"the variable {name} must be a whole number from {low} to {high}, and is {found}")
    return int(text)


_MOST_RANKS = 2**16


def from_torchrun(environment: Mapping[str, str]) -> Placement | None:
    """Also Kubeflow's PyTorchJob, and whatever else sets these variables."""
    if (size := whole_number(environment, "WORLD_SIZE", 1, _MOST_RANKS, 1)) == 1:
        return None
    if not (host := environment.get("MASTER_ADDR", "").strip()):
        raise ConfigError(f"WORLD_SIZE is {size}, so the variable MASTER_ADDR must name the host of rank 0")
    rank = whole_number(environment, "RANK", 0, size - 1)
    together = host in LOOPBACK
    return Placement(
        source="torchrun" if "TORCHELASTIC_RUN_ID" in environment else "WORLD_SIZE",
        index=rank,
        trainers=rank_names(size),
        chief=Address(host, whole_number(environment, "MASTER_PORT", 1, 65535)),
        host=host if together else None,
        local_index=whole_number(environment, "LOCAL_RANK", 0, size - 1, rank if together else 0),
        local_count=whole_number(environment, "LOCAL_WORLD_SIZE", 1, size, size if together else 1),
        launcher_store=environment.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
    )


def from_slurm(environment: Mapping[str, str]) -> Placement | None:
    """Only a step that `srun` started. A batch script also has `SLURM_NTASKS`, but is one process."""
    if (size := whole_number(environment, "SLURM_STEP_NUM_TASKS", 1, _MOST_RANKS, 1)) == 1:
        return None
    nodes = environment.get("SLURM_STEP_NODELIST") or environment.get("SLURM_JOB_NODELIST", "")
    # The first of `gpu[01-04,07],cpu9` is `gpu01`.
    if not (host := environment.get("MASTER_ADDR") or re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes).partition(",")[0]):
        raise ConfigError("Slurm has set no SLURM_STEP_NODELIST, so MASTER_ADDR must name the host of task 0")
    job, step = (whole_number(environment, f"SLURM_{name}_ID", 0, 10**12, 0) for name in ("JOB", "STEP"))
    per_node = re.match(r"\d+", environment.get("SLURM_STEP_TASKS_PER_NODE", ""))
    return Placement(
        source="Slurm",
        index=whole_number(environment, "SLURM_PROCID", 0, size - 1),
        trainers=rank_names(size),
        # Below the ports that the kernel hands out, and different for jobs and steps that share a node.
        chief=Address(host, whole_number(environment, "MASTER_PORT", 1, 65535, 15000 + (job * 16 + step) % 15000)),
        host=host if host in LOOPBACK else None,
        local_index=whole_number(environment, "SLURM_LOCALID", 0, size - 1, 0),
        local_count=int(per_node[0]) if per_node else 1,
        cores=whole_number(environment, "SLURM_CPUS_PER_TASK", 1, 2**16, 0) or None,
    )


def find_placement(environment: Mapping[str, str] = os.environ) -> Placement:
    cluster, ranks = from_tf_config(environment.get("TF_CONFIG", "")), from_torchrun(environment)
    if cluster and ranks:
        raise ConfigError("TF_CONFIG and WORLD_SIZE both describe a job of several processes. Unset one of them.")
    # Under Slurm, a launcher that runs once on each node has the last word, even if it starts a single process.
    return cluster or ranks or (None if "WORLD_SIZE" in environment else from_slurm(environment)) or Placement()
