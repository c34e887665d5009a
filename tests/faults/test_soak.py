"""A long run, which must need no more at its end than after its start."""

import gc
import math

import psutil

import milepost as mp

from faults.campaign import result_files, scaled
from jobs import succeeded
from support import Call, Plain, eval_data, train, train_data

SAVES = 200
MOST_GROWTH = {"kB": 2048, "threads": 0, "open files": 0, "children": 0, "objects": 20 * SAVES}


def test_100_000_steps_need_no_more_memory_threads_or_files(run, jobs, figures):
    every = scaled(100_000 // SAVES)

    def main():
        process, readings = psutil.Process(), []

        def read(ctx):
            if ctx.step % (10 * every) == 0:  # Just before a save, when the last one's work is done.
                gc.collect()
                counts = process.num_threads(), process.num_fds(), len(process.children()), len(gc.get_objects())
                readings.append(dict(zip(MOST_GROWTH, (process.memory_info().rss // 1024, *counts), strict=True)))

        spec = mp.EvalSpec(eval_data(), exporters=mp.BestExporter(), keep_best="loss")
        config = {"save_checkpoints_steps": every, "keep_checkpoint_max": 3}
        train(run, Plain(), SAVES * every, spec, train_data(), config, hooks=[Call(after_step=read)], ema_decay=0.99)
        return readings

    (process := jobs.start(main, {})).wait(timeout=math.inf)
    [readings] = succeeded([process])
    assert len(result_files(run)) == SAVES
    figures["steps"] = SAVES * every
    for name, limit in MOST_GROWTH.items():
        # The least of three, since the renewal of a claim may have a file open at that moment.
        early, late = (min(reading[name] for reading in part) for part in (readings[1:4], readings[-3:]))
        figures[f"{name} early"], figures[f"{name} late"] = early, late
        assert late - early <= limit, [reading[name] for reading in readings]
