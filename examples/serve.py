"""Serving an ONNX export of a built-in task with onnxruntime and NumPy alone. Copy the part that you need.

    python examples/serve.py EXPORT INPUT

INPUT is a CSV file with a header for a table, and otherwise an image, which Pillow decodes. Dates must be in
ISO 8601 here, as in 2024-03-31 or 2024-03-31 14:05.
"""

import bisect
import csv
import hashlib
import itertools
import json
import re
import sys
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import onnxruntime


class Export:
    def __init__(self, folder):
        self.facts = json.loads(Path(folder, "metadata.json").read_text(encoding="utf-8"))
        self.labels = self.facts["labels"]
        self._session = onnxruntime.InferenceSession(Path(folder, "model.onnx"))

    def classify(self, images):
        """The class of each image. An image is an array of bytes: height, width, and channels if it has any."""
        size = self.facts["preprocessing"]["size"]
        (logits,) = self._session.run(None, {"pixels": np.stack([resized(image, size, size) for image in images])})
        return [self.labels[index] for index in logits.argmax(1)]

    def detect(self, image):
        """Boxes as left, top, right and bottom in the image's own pixels, with their scores and classes."""
        height, width, wanted = *image.shape[:2], self.facts["resize_to"]
        if "width" not in wanted:
            factor = min(wanted["short_side"] / min(width, height), wanted["longest_side"] / max(width, height))
            wanted = {"width": round(width * factor), "height": round(height * factor)}
        outputs = self._session.run(None, {"images": resized(image, wanted["height"], wanted["width"])[None]})
        boxes, scores, labels, count = (output[0] for output in outputs)
        boxes = boxes * ([width / wanted["width"], height / wanted["height"]] * 2)
        return boxes[:count], scores[:count], [self.labels[index] for index in labels[:count]]

    def predict_rows(self, rows):
        """Each class's probability, or the value of a regression. A row maps names of columns to their text."""
        encoding = self.facts["preprocessing"]
        rows = [
            {key: text.strip() for key, text in row.items() if text.strip() not in encoding["missing"]} for row in rows
        ]
        inputs = {}
        for name, columns in encoding["columns"].items():
            if name == "numbers":
                inputs[name] = np.float32([[x for column in columns for x in numbers(column, row)] for row in rows])
            elif columns[0]["kind"] == "words":
                inputs[name] = ngram_ids(columns[0], rows)
            else:
                inputs[name] = np.int64([[category(columns[0], row)] for row in rows])
        (output,) = self._session.run(None, inputs)
        if self.labels is None:
            return output[:, 0]
        logits = np.hstack([np.zeros_like(output), output]) if output.shape[1] == 1 else output
        odds = np.exp(logits - logits.max(1, keepdims=True))
        return odds / odds.sum(1, keepdims=True)


def resized(image, height, width):
    """Bilinear with antialiasing, as Pillow's. The result has its channels first."""
    pixels = np.atleast_3d(image).transpose(2, 0, 1)
    if pixels.shape[1:] == (height, width):
        return pixels

    def weights(new, old):
        distances = np.abs((np.arange(new)[:, None] + 0.5) * old / new - (np.arange(old) + 0.5))
        triangle = np.clip(1 - distances / max(old / new, 1), 0, None)
        return triangle / triangle.sum(1, keepdims=True)

    return np.rint(weights(height, pixels.shape[1]) @ np.rint(pixels @ weights(width, pixels.shape[2]).T)).astype("u1")


def numbers(column, row):
    value = row.get(column["key"], column["default_value"])
    if is_time := column["kind"] == "time" and value is not None:
        value = (date(value) - datetime(1970, 1, 1)) / timedelta(1)
    scaled = 0.0 if value is None else (float(value) - column["mean"]) / column["std"]
    scaled = np.clip(scaled, -6, 6) if is_time else scaled
    return [scaled, column["key"] not in row] if column["flag_missing"] else [scaled]


def date(text):
    return datetime.fromisoformat(text).replace(tzinfo=None)


def ngram_ids(column, rows):
    """Of each row's known words and pairs of words, filled up with 0."""
    known = {int(digits, 16): at for at, digits in enumerate(re.findall(".{8}", column["hashes"]), 1)}
    found = []
    for row in rows:
        words = re.findall(r"[^\W\u3040-\u30ff\u3400-\u9fff]+|\w", row.get(column["key"], "").casefold())[:256]
        hashes = {text_hash(part) % 2**32 for part in (*words, *map(" ".join, itertools.pairwise(words)))}
        found.append([known[each] for each in hashes & known.keys()])
    return np.int64([ids + [0] * (max(2, *map(len, found)) - len(ids)) for ids in found])


def text_hash(text):
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def category(column, row):
    """A row's id in a categorical column. They count from 1, and 0 is no category."""
    kind = column["kind"]
    if kind == "crossed":
        mixed, ids = 0, [category(part, row) for part in column["keys"]]
        for part in ids:  # SplitMix64's finalizer.
            mixed = (mixed + part) % 2**64
            mixed = (mixed ^ mixed >> 30) * 0xBF58476D1CE4E5B9 % 2**64
            mixed = (mixed ^ mixed >> 27) * 0x94D049BB133111EB % 2**64
            mixed ^= mixed >> 31
        return mixed % column["hash_bucket_size"] + 1 if all(ids) else 0
    if kind == "bucketized":
        value = row.get(column["source"]["key"], column["source"]["default_value"])
        return 0 if value is None else bisect.bisect(column["boundaries"], float(value)) + 1
    if (text := row.get(column["key"])) is None:
        return 0
    if kind == "date_part":
        when = date(text)
        return {"weekday": when.isoweekday(), "month": when.month, "day": when.day, "hour": when.hour + 1}[
            column["part"]
        ]
    if kind == "identity":
        return (int(text) if 0 <= int(text) < column["num_buckets"] else column["default_value"]) + 1
    if kind == "hashed":
        return text_hash(text) % column["hash_bucket_size"] + 1
    if kind == "text":
        return text_hash(text) or 1
    if text in column["vocabulary"]:
        return column["vocabulary"].index(text) + 1
    if column["num_oov_buckets"]:
        return len(column["vocabulary"]) + text_hash(text) % column["num_oov_buckets"] + 1
    return column["default_value"] + 1


def main(folder, path):
    export = Export(folder)
    if "columns" in export.facts["preprocessing"]:
        with open(path, encoding="utf-8-sig", newline="") as file:
            print(export.labels, export.predict_rows(csv.DictReader(file, skipinitialspace=True)), sep="\n")
        return
    from PIL import Image, ImageOps

    grey = export.facts["preprocessing"].get("channels") == 1
    image = np.asarray(ImageOps.exif_transpose(Image.open(path)).convert("L" if grey else "RGB"))
    if "resize_to" in export.facts:
        for box, score, label in zip(*export.detect(image), strict=True):
            print(label, f"{score:.3f}", *np.round(box, 1))
    else:
        print(*export.classify([image]))


if __name__ == "__main__":
    main(*sys.argv[1:])
