"""`score`."""

from pathlib import Path
from typing import Annotated

import typer

from milepost.cli.common import JsonOption, OverridesOption, print_json, reader_options
from milepost.errors import ConfigError, require
from milepost.notices import warn, write_out


def score(
    truth: Annotated[
        str, typer.Argument(metavar="TRUTH", help="Labelled boxes: COCO, VOC, YOLO or TFRecords.", show_default=False)
    ],
    detections: Annotated[Path, typer.Argument(metavar="DETECTIONS", help="COCO results JSON.", show_default=False)],
    metric: Annotated[str | None, typer.Option(help="coco (the default), or voc.")] = None,
    map_type: Annotated[
        str | None, typer.Option("--map-type", "--map_type", help="For voc: 11point (the default), or integral.")
    ] = None,
    iou: Annotated[float | None, typer.Option(help="For voc: the least overlap of a match. By default, 0.5.")] = None,
    classwise: Annotated[bool, typer.Option("--classwise", help="Add each class's AP.")] = False,
    max_detections: Annotated[int, typer.Option(min=1, help="The most that count, for each image and class.")] = 100,
    overrides: OverridesOption = None,
    as_json: JsonOption = False,
) -> None:
    """Score saved detections against labelled boxes. -o sets an option of the reader."""
    for_voc = map_type is not None or iou is not None
    if metric == "coco" and for_voc:
        raise ConfigError("--map-type and --iou are for --metric voc. COCO's scores have their own thresholds.")
    require("hotcoco", "vision")
    import numpy as np

    from milepost.datasets.detection import DetectionOptions, open_detections
    from milepost.tasks.detection.results import read_results
    from milepost.tasks.detection.scores import DetectionScores, Truth

    labelled = open_detections(truth, DetectionOptions.from_mapping(reader_options(overrides)), images=False)
    for problem in labelled.problems:
        warn(problem)
    scorer = DetectionScores(
        labelled.classes,
        metric or ("voc" if for_voc else "coco"),
        map_type or "11point",
        0.5 if iou is None else iou,
        classwise,
        max_detections,
    )
    ids = [labelled.image_id(index) for index in range(len(labelled))]
    columns = {name: getattr(labelled, name) for name in ("labels", "boxes", "crowd", "difficult", "area")}
    found = read_results(detections, ids, labelled.class_ids, labelled.classes)
    scores = scorer.score(
        Truth(images=np.repeat(np.arange(len(ids)), np.diff(labelled.offsets)), **columns), found, ids
    )
    if as_json:
        print_json(scores)
        return
    width = max(map(len, scores))
    for name, value in scores.items():
        write_out(f"{name:<{width}}  {'undefined' if np.isnan(value) else f'{value:.4f}'}")
