import threading

import milepost as mp

from support import train, wait_until


def test_no_thread_outlives_its_save(run):
    def savers():
        return {thread for thread in threading.enumerate() if thread.name.startswith("milepost-save")}

    class Watch(mp.Hook):
        def on_checkpoint(self, ctx, checkpoint):
            wait_until(lambda: savers() <= earlier, timeout=10)
            seen.append(checkpoint.step)

    earlier, seen = savers(), []
    train(run, steps=4, config={"save_checkpoints_steps": 2}, hooks=[Watch()])
    assert seen == [2, 4]
