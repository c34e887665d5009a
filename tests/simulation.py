"""Simulated evaluation sets with a known truth, each scored by two models whose errors are alike."""

import numpy as np


def alike(generator, *shape, correlation=0.8):
    """Two standard normal arrays."""
    shared, own = generator.normal(size=shape), generator.normal(size=(2, *shape))
    return np.sqrt(correlation) * shared + np.sqrt(1 - correlation) * own


def objects(generator, images):
    """Columns of true boxes, and of each model's detections. An image's objects are easy or hard together."""
    counts = generator.poisson(3, images)
    owners = np.repeat(np.arange(images), counts)
    labels = generator.choice(3, len(owners), p=[0.5, 0.3, 0.2])
    corners = generator.uniform(0, 500, (len(owners), 2))
    boxes = np.hstack([corners, corners + generator.uniform(30, 90, (len(owners), 2))])
    excused = generator.random((2, len(owners))) < 0.04
    truth = {"images": owners, "labels": labels, "boxes": boxes, "crowd": excused[0], "difficult": excused[1]}
    truth["area"] = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    eases = 0.6 * generator.normal(size=images)[owners] + 0.8 * alike(generator, len(owners))
    jitters = alike(generator, len(owners), 4)
    strays = np.repeat(np.arange(images), generator.poisson(2, images))
    stray_corners, stray_labels = generator.uniform(0, 500, (len(strays), 2)), generator.integers(3, size=len(strays))
    found = []
    for skill, ease, jitter, lure in zip((0, 0.15), eases, jitters, alike(generator, len(strays)), strict=True):
        seen = ease + skill > -1.1
        near = boxes + jitter * 4 * np.exp(-0.3 * (ease + skill))[:, None]
        columns = {
            "images": np.concatenate([owners[seen], strays]),
            "labels": np.concatenate([labels[seen], stray_labels]),
            "boxes": np.concatenate([near[seen], np.hstack([stray_corners, stray_corners + 60])]),
            "scores": 1 / (1 + np.exp(-np.concatenate([ease[seen] + skill, lure - 1]))),
        }
        found.append(columns)
    return truth, found


def scenes(generator, images):
    """For each model, a prediction and a target for each image, as the detection task gives them."""
    truth, found = objects(generator, images)

    def split(columns, names):
        order, edges = np.argsort(columns["images"]), np.bincount(columns["images"], minlength=images).cumsum()[:-1]
        parts = {new: np.split(columns[old][order], edges) for old, new in names.items()}
        return [{name: part[image] for name, part in parts.items()} for image in range(images)]

    targets = split(truth, {"boxes": "truth"} | {name: name for name in ("labels", "crowd", "difficult", "area")})
    predictions = [split(columns, {"boxes": "boxes", "scores": "scores", "labels": "class_ids"}) for columns in found]
    return [[({**own[image], "image_id": image}, targets[image]) for image in range(images)] for own in predictions]
