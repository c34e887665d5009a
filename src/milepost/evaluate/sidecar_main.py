"""The sidecar's process. Its argument is the descriptor of a pipe from the trainer."""

import faulthandler
import json
import math
import sys
from multiprocessing.connection import Connection


def main(descriptor: int) -> int:
    faulthandler.enable()
    pipe = Connection(descriptor)
    payload = pipe.recv_bytes()

    import cloudpickle

    from milepost.errors import MilepostError, explain
    from milepost.evaluate.follow import drain, follow
    from milepost.evaluate.running import close, open_evaluator
    from milepost.notices import logger
    from milepost.run.directory import Run
    from milepost.runtime import pickling
    from milepost.runtime.signals import StopSignals

    signals = StopSignals()
    try:
        task, config, specs, settings, level = cloudpickle.loads(payload)
        del payload
        pickling.adopt(*settings)
        logger().setLevel(level)
        evaluator = open_evaluator(Run(config.model_dir), task, config, specs, signals, guest=False)
    except Exception as error:  # noqa: BLE001  # The trainer reports it, before its first step.
        known = isinstance(error, MilepostError)
        pipe.send_bytes(f"{'' if known else 'the sidecar could not start: '}{explain(error)}".encode())
        return 2
    pipe.send_bytes(b"")
    if earlier := pipe.recv_bytes():
        # What ran out of memory here is left to the trainer's process, which has more room once it is done.
        evaluator.takes = lambda status: not status.waits_for_memory
        for evaluation in evaluator.evaluations:
            evaluation.expendable = True
        with signals:
            try:
                follow(evaluator, math.inf, signals.check, deferred=False)
                evaluator.retry = json.loads(earlier)
                for deferred in (False, True):
                    drain(evaluator, signals.check, deferred=deferred)
            finally:
                close(evaluator)
    return 0


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1])))
