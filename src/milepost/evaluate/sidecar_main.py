"""The sidecar's process. Its arguments are the descriptor of a pipe from the trainer, and the trainer's process id."""

import math
import os
import sys
import threading
import time
from multiprocessing.connection import Connection


def _end_with(parent: int) -> None:
    # The pipe's end would not tell: the trainer's loader workers inherit it, and may outlive the trainer.
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(1)


def main(descriptor: int, parent: int) -> int:
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    pipe = Connection(descriptor)
    payload = pipe.recv_bytes()

    import cloudpickle

    from milepost.errors import MilepostError, explain
    from milepost.evaluate.follow import follow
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
    if pipe.recv_bytes() == b"go":
        with signals:
            try:
                # What ran out of memory here is left to the trainer's process, which has more room once it is done.
                follow(evaluator, math.inf, signals.check, deferred=False)
            finally:
                close(evaluator)
    return 0


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), int(sys.argv[2])))
