import os
import subprocess
import sys
import textwrap
import threading
import time

import psutil
import pytest

import milepost as mp

from support import Call, Noisy, at_step, eval_data, on_disk, scored, scores, task_with, train, wait_until


def quick_to_import():
    """Scored by its loss alone, so that a sidecar starts without torchmetrics."""
    return task_with(Noisy, build_metrics=lambda _: {})


def evaluators(run):
    return [role["pid"] for role in mp.status(run)["roles"] if role["role"] == "evaluator"]


def test_a_sidecar_is_started_again_when_killed_and_gives_the_inline_results(run, other, caplog):
    def kill(ctx):
        wait_until(lambda: scored(run))
        os.kill(evaluators(run)[0], 9)

    slow = Call(start=lambda ctx: time.sleep(0.1))
    spec = {"input_fn": eval_data(), "exporters": [mp.BestExporter(), mp.FinalExporter()]}
    heard = []
    hooks = [at_step(52, kill), Call(on_result=lambda ctx, result: heard.append(result.step))]
    sidecar = mp.EvalSpec(**spec, when="sidecar", hooks=[slow])
    metrics, exports = train(run, quick_to_import(), 105, sidecar, hooks=hooks, config={"keep_checkpoint_max": 2})
    expected, their_exports = train(other, quick_to_import(), 105, mp.EvalSpec(**spec))
    assert metrics == expected and scores(run) == scores(other) and heard == scored(run) and on_disk(run) == [100, 105]
    assert exports == {name: path.replace(str(other), str(run)) for name, path in their_exports.items()}
    assert "the sidecar was killed by signal 9" in caplog.text and not evaluators(run)


def test_a_plain_script_needs_no_guard_and_what_ran_out_of_memory_is_scored_after_training(run, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        textwrap.dedent(f"""
            import os, torch, milepost as mp
            print("top level")
            TRAINER = os.getpid()
            class Task(mp.Task):
                def build_model(self): return torch.nn.Linear(2, 1)
                def loss(self, model, batch): return model(batch).square()
            class Strike(mp.Hook):
                def before_step(self, ctx):
                    if ctx.step == 4 and os.getpid() != TRAINER: raise torch.OutOfMemoryError
            data = lambda: mp.Batches(torch.ones(8, 2), 4)
            estimator = mp.Estimator(Task(), mp.RunConfig({str(run)!r}, save_checkpoints_steps=2))
            mp.train_and_evaluate(estimator, mp.TrainSpec(data, 6), mp.EvalSpec(data, when="sidecar", hooks=[Strike()]))
        """)
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    assert done.stdout == "top level\n" and "top level" not in done.stderr
    assert "It waits until training has ended" in done.stderr and scored(run) == [2, 4, 6]


def test_a_sidecar_ends_with_its_parent(run, spawn):
    task, spec = quick_to_import(), mp.EvalSpec(eval_data(), when="sidecar")
    trainer = spawn(lambda: train(run, task, evals=spec, hooks=[at_step(7, lambda ctx: time.sleep(600))]))
    sidecar = psutil.Process(wait_until(lambda: evaluators(run))[0])
    os.kill(trainer.pid, 9)

    def gone():
        try:
            return sidecar.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert wait_until(gone)


def test_specs_that_cannot_be_sent_fail_before_the_first_step(run):
    with pytest.raises(mp.ConfigError, match=r"cannot be sent to a sidecar: .*lock"):
        train(run, task_with(lock=threading.Lock()), evals=mp.EvalSpec(eval_data(), when="sidecar"))
    assert not run.exists()


def test_a_broken_evaluation_fails_its_trial_in_the_sidecar(run):
    with pytest.raises(mp.ConfigError, match="has no metric 'f1'"):
        train(run, evals=mp.EvalSpec(eval_data(), when="sidecar", keep_best=mp.KeepBest("f1")))
    assert not run.exists()
