"""Images with boxes: COCO, VOC, YOLO, TFRecords, LabelMe, CVAT and tables of boxes, all read into one form."""

from milepost.datasets.detection.annotations import Annotations
from milepost.datasets.detection.collecting import BadDataError
from milepost.datasets.detection.drawing import draw
from milepost.datasets.detection.entries import DetectionOptions
from milepost.datasets.detection.opening import open_detections, open_unlabelled
from milepost.datasets.detection.recognising import format_of

__all__ = ["Annotations", "BadDataError", "DetectionOptions", "draw", "format_of", "open_detections", "open_unlabelled"]
