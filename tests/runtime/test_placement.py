import json

import pytest

import milepost as mp
from milepost.runtime.distributed.environment import find_placement
from milepost.runtime.distributed.placement import Placement

from support import Plain, train

CLUSTER = {"chief": ["a:1"], "worker": ["b:1", "a:2"], "ps": ["c:1", "[::1]:7"]}
TORCHRUN = {"WORLD_SIZE": "4", "RANK": "3", "LOCAL_RANK": "1", "MASTER_ADDR": "node", "MASTER_PORT": "29500"}


def tf_config(cluster=CLUSTER, kind="worker", index=0, **more):
    return {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": kind, "index": index}, **more})}


@pytest.mark.parametrize(
    "environment",
    [
        {},
        {"TF_CONFIG": ""},
        {"TF_CONFIG": "{}"},
        {"TF_CONFIG": '{"environment": "cloud", "task": {"type": "master", "index": 0}}'},
        {"WORLD_SIZE": "1", "SLURM_STEP_NUM_TASKS": "2"},
        {"SLURM_NTASKS": "8", "SLURM_PROCID": "0"},
    ],
)
def test_what_describes_no_cluster_is_one_process(environment):
    assert find_placement(environment) == Placement()


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        (tf_config(index=1), {"index": 2, "ranks": 1, "host": "a", "local_index": 1, "name": "worker 1 (a:2)"}),
        (tf_config(kind="ps", index="1"), {"role": "ps", "host": "::1", "name": "ps 1 ([::1]:7)"}),
        (tf_config(kind="evaluator"), {"role": "evaluator", "evaluator": "possible"}),
        (tf_config({"chief": ["a:1"], "worker": ["b:1"], "evaluator": ["e"]}), {"ranks": 2, "evaluator": "listed"}),
        (tf_config({"master": ["a:1"], "worker": ["b:1"]}, "master"), {"is_chief": True, "ranks": 2}),
        (tf_config({"worker": {"1": "b:1", "0": "a:1"}, "ps": []}), {"is_chief": True, "chief": ("a", 1), "ranks": 2}),
        (tf_config(environment="cloud", job={}, model_dir="s3://b/run"), {"model_dir": "s3://b/run"}),
        (TORCHRUN | {"TF_CONFIG": "{}"}, {"index": 3, "ranks": 4, "local_index": 1, "chief": ("node", 29500)}),
        (
            {"SLURM_STEP_NUM_TASKS": "8", "SLURM_PROCID": "5", "SLURM_LOCALID": "1", "SLURM_JOB_ID": "2"}
            | {"SLURM_STEP_NODELIST": "r[2,4]n[07-09,11],cpu3", "SLURM_STEP_TASKS_PER_NODE": "4(x2)"},
            {"index": 5, "ranks": 8, "local_index": 1, "local_count": 4, "chief": ("r2n07", 15032)},
        ),
    ],
)
def test_the_common_dialects_are_understood(environment, expected):
    place = find_placement(environment)
    assert {key: getattr(place, key) for key in expected} == expected


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"TF_CONFIG": "{'cluster': {}}"}, "TF_CONFIG is not JSON"),
        ({"TF_CONFIG": "[" * 100_000}, "TF_CONFIG is not JSON"),
        ({"TF_CONFIG": "[]"}, "must be a JSON object"),
        ({"TF_CONFIG": json.dumps({"cluster": CLUSTER})}, "task.type is required"),
        ({"TF_CONFIG": json.dumps({"cluster": CLUSTER, "task": {"type": "ps"}})}, "task.index is required"),
        ({"TF_CONFIG": json.dumps({"sparseCluster": {"worker": {"1": "a:1"}}, "task": {}})}, "sparseCluster"),
        (tf_config(index=2), "task.index is 2, and cluster.worker ends at index 1"),
        (tf_config(index=-1), "task.index must be"),
        (tf_config(index=True), "task.index must be"),
        (tf_config(kind="wroker"), "task.type cannot be 'wroker'. Did you mean worker"),
        (tf_config({"chief": ["a:1"]}), "there is no cluster.worker"),
        (tf_config({"workers": ["a:1"]}), "cluster.workers is no role"),
        (tf_config(CLUSTER | {"chief": ["x:1", "y:1"]}), "cluster.chief must name one chief, not 2"),
        (tf_config(CLUSTER | {"master": ["x:1"]}), "cluster.chief and cluster.master"),
        (tf_config({"worker": "a:1"}), "cluster.worker must be a list"),
        (tf_config({"worker": ["a:1", "b"]}), r"cluster.worker\[1\] must be"),
        (tf_config({"worker": ["a:99999"]}), r"cluster.worker\[0\] must be"),
        (tf_config({"worker": ["a:1"], "ps": ["a:1"]}), r"cluster.ps\[0\] is a:1, and so is cluster.worker\[0\]"),
        (tf_config({"ps": ["a:1"]}, "ps"), "nobody would train"),
        (tf_config(model_dir=3), "model_dir must be text"),
        (tf_config() | TORCHRUN, "TF_CONFIG and WORLD_SIZE"),
        (TORCHRUN | {"RANK": "4"}, "RANK must be a whole number from 0 to 3"),
        ({"WORLD_SIZE": "2"}, "MASTER_ADDR"),
    ],
)
def test_a_malformed_environment_names_the_field_and_writes_nothing(run, monkeypatch, environment, message):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(mp.ConfigError, match=message):
        train(run)
    assert not run.exists()


def test_tf_config_gives_the_run_directory_where_the_program_does_not(run, other, monkeypatch):
    monkeypatch.setenv("TF_CONFIG", json.dumps({"model_dir": str(run)}))
    assert (mp.Estimator(Plain()).model_dir, mp.Estimator(Plain(), model_dir=other).model_dir) == (str(run), str(other))
