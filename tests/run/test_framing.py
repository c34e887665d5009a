import io
import random

import pytest
from tensorboard.summary.writer.record_writer import RecordWriter

from milepost.run.logs.framing import framed


@pytest.mark.parametrize("size", [0, 1, 5000])
def test_a_record_is_framed_as_tensorboard_frames_it(size):
    record, theirs = random.Random(size).randbytes(size), io.BytesIO()
    RecordWriter(theirs).write(record)
    assert framed(record) == theirs.getvalue()
