"""What a task that predicts boxes saves and shows."""

from collections.abc import Iterator, Mapping
from typing import Any

from milepost.data.nested import to_plain
from milepost.spec.task import Task
from milepost.tasks.detection import results

_PER_BOX = ("boxes", "scores", "class_ids", "classes", "category_ids")
_PICTURED_SCORE = 0.3
"""Low, so that the pictures of early checkpoints are not all empty."""


class BoxOutputs(Task):
    """For predictions with an `image_id`, and `boxes`, `scores`, `class_ids`, `classes` and `category_ids` by box."""

    def prediction_records(self, prediction: Any) -> Iterator[dict[str, Any]]:
        return results.records(prediction)

    def pictures(self, batch: Any, predictions: Any) -> Iterator[Any]:
        """Each image as the network saw it: on the left with the detections, and on the right with its labels."""
        from PIL import Image

        from milepost.datasets.detection.drawing import draw

        labels = self.describe()["labels"]
        for pixels, target, prediction in zip(*batch, predictions, strict=True):
            image = Image.fromarray(pixels.permute(1, 2, 0).contiguous().cpu().numpy())
            resized = prediction["boxes"] * target["scale"].repeat(2)
            found = confident(to_plain({**prediction, "boxes": resized}), _PICTURED_SCORE)
            panels = [draw(image, found["boxes"], found["classes"], found["scores"])]
            if names := [labels[label] for label in target["labels"].tolist()]:
                panels.append(draw(image, target["boxes"].tolist(), names))
            picture = Image.new("RGB", (image.width * len(panels), image.height))
            for place, panel in enumerate(panels):
                picture.paste(panel, (place * image.width, 0))
            yield picture


def confident(prediction: Mapping[str, Any], threshold: float) -> dict[str, Any]:
    """One image's prediction, as lists, with only the boxes of at least this score."""
    kept = [place for place, score in enumerate(prediction["scores"]) if score is not None and score >= threshold]
    return {key: [value[place] for place in kept] if key in _PER_BOX else value for key, value in prediction.items()}
