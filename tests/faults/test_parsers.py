"""Whatever a parser is given, it accepts or refuses with a clear error, within the caps on memory and time."""

import pytest

from faults import targets
from faults.campaign import scaled
from faults.fuzzing import MOST_SECS, fuzz
from jobs import succeeded

CASES = {
    targets.yaml_configs: 700,
    targets.paddle_configs: 700,
    targets.pipeline_configs: 800,
    targets.tfrecords: 600,
    targets.annotations: 1500,
    targets.tables: 400,
    targets.labelling_tools: 1000,
    targets.image_sets: 600,
    targets.workbooks: 400,
    targets.json_lines: 400,
    targets.idx_files: 300,
    targets.tf_configs: 3000,
    targets.run_documents: 300,
}


@pytest.mark.parametrize("prepare", CASES, ids=lambda prepare: prepare.__name__)
def test_a_damaged_file_gets_a_clear_error(tmp_path, jobs, chance, figures, prepare):
    (folder := tmp_path / "files").mkdir()
    cases = scaled(CASES[prepare])
    process = jobs.start(lambda: fuzz(prepare, folder, cases, chance), {})
    process.wait(timeout=10 * MOST_SECS + cases)
    [(counts, faults)] = succeeded([process])
    figures.update(counts)
    assert not faults, "\n".join(faults)
    assert counts["accepted"] and counts["refused"]
