import json
import math
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from milepost.errors import ConfigError, NonFiniteError
from milepost.tasks.detection.scores import DetectionScores

DATA = Path(os.environ.get("MILEPOST_DATA", ""))
needs_data = pytest.mark.skipif(not (DATA / "coco_scoring").exists(), reason="needs the scoring sets in $MILEPOST_DATA")
TWELVE = ["AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl"]
BOX, ELSEWHERE = [10, 10, 60, 60], [200, 200, 250, 250]


def image(truth=(), found=(), scores=None, difficult=(), crowd=(), labels=None, guessed=None, image_id=0):
    boxes = torch.tensor(truth, dtype=torch.float64).reshape(-1, 4)
    prediction = {
        "image_id": image_id,
        "boxes": torch.tensor(found, dtype=torch.float64).reshape(-1, 4),
        "scores": torch.tensor(scores or [1 - place / 1000 for place in range(len(found))]),
        "class_ids": torch.tensor(guessed or [0] * len(found)),
    }
    target = {"truth": boxes, "labels": torch.tensor(labels or [0] * len(truth))}
    target["area"] = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    for name, places in {"difficult": difficult, "crowd": crowd}.items():
        target[name] = torch.tensor([place in places for place in range(len(truth))])
    return prediction, target


def scored(*images, classes=("cat", "dog"), **settings):
    metric = DetectionScores(classes, **settings)
    for prediction, target in images:
        metric.update([prediction], [target])
    return metric.compute()


def corners(box):
    return [box[0], box[1], box[0] + box[2], box[1] + box[3]]


def untidy(seed):
    """Shuffled ids with gaps, crowds, empty images, every size of object, and many equal scores."""
    generator, boxes, found = random.Random(seed), [], []
    ids = generator.sample(range(200), 30)
    for image_id in ids:
        for _ in range(generator.randrange(7)):
            box = [generator.uniform(10, 300), generator.uniform(10, 300), *[generator.uniform(12, 150)] * 2]
            own = {"image_id": image_id, "category_id": generator.choice([0, 5, 90])}
            facts = {"id": len(boxes) + 1, "area": box[2] * box[3] * 0.8, "iscrowd": int(generator.random() < 0.1)}
            boxes.append({**own, **facts, "bbox": box})
            for _ in range(generator.randrange(4)):
                near = [side + generator.uniform(-9, 9) for side in box]
                found.append({**own, "bbox": near, "score": generator.randrange(1, 8) / 8})
    images = [{"id": each, "file_name": f"{each}.jpg", "width": 500, "height": 500} for each in ids]
    categories = [{"id": each, "name": f"class {each}"} for each in (0, 5, 90)]
    return {"info": {}, "images": images, "annotations": boxes, "categories": categories}, found


@pytest.fixture
def score(cli, tmp_path):
    def call(truth, found, *options):
        for name, document in {"truth.json": truth, "found.json": found}.items():
            (tmp_path / name).write_text(document if isinstance(document, str) else json.dumps(document))
        code, out, err = cli("score", "truth.json", "found.json", "--json", *options)
        return (code, err) if code else json.loads(out)

    return call


@pytest.mark.parametrize("seed", range(3))
def test_the_metric_and_the_command_agree_with_pycocotools(score, seed):
    truth, found = untidy(seed)
    labelled = COCO()
    labelled.dataset = json.loads(json.dumps(truth))
    labelled.createIndex()
    reference = COCOeval(labelled, labelled.loadRes([dict(each) for each in found]), "bbox")
    for stage in (reference.evaluate, reference.accumulate, reference.summarize):
        stage()
    expected = dict(zip(TWELVE, reference.stats, strict=True))
    each = reference.eval["precision"][..., 0, -1].mean(axis=(0, 1))
    expected |= {f"AP/class {category}": value for category, value in zip((0, 5, 90), each, strict=True)}
    assert score(truth, found, "--classwise") == pytest.approx(expected, abs=1e-9)

    images = []
    for entry in truth["images"]:
        own, guesses = (
            [row for row in rows if row["image_id"] == entry["id"]] for rows in (truth["annotations"], found)
        )
        labels, guessed = ([[0, 5, 90].index(row["category_id"]) for row in rows] for rows in (own, guesses))
        boxes = ([corners(row["bbox"]) for row in rows] for rows in (own, guesses))
        crowd = [place for place, row in enumerate(own) if row["iscrowd"]]
        images.append(image(*boxes, [row["score"] for row in guesses], (), crowd, labels, guessed, entry["id"]))
        images[-1][1]["area"] *= 0.8
    classes = ["class 0", "class 5", "class 90"]
    assert scored(*images, classes=classes, classwise=True) == pytest.approx(expected, abs=1e-9)


@needs_data
def test_cocos_own_example_gives_its_twelve_numbers(cli):
    folder = DATA / "coco_scoring"
    files = [folder / f"instances_val2014_{name}.json" for name in ("100", "fakebbox100_results")]
    expected = json.loads((folder / "expected_bbox_pycocotools.json").read_text())
    found = json.loads(cli("score", *files, "--json")[1])
    assert list(found) == TWELVE and found == pytest.approx({name: expected[name] for name in TWELVE}, abs=1e-9)


def rows_of(file):
    lines = file.read_text().splitlines() if file.exists() else []
    return [[float(word) for word in line.split()[1:]] for line in lines if line.strip()]


@needs_data
@pytest.mark.parametrize(("iou", "answers"), [(0.5, (0.886364, 0.895833)), (0.75, (0.492424, 0.509722))])
def test_a_folder_of_voc_files_gives_its_published_scores(cli, tmp_path, iou, answers):
    folder = DATA / "voc_scoring" / "toyexample"
    found = [
        {"image_id": file.stem, "category_id": 1, "bbox": [x1, y1, x2 - x1, y2 - y1], "score": score}
        for file in sorted((folder / "dets_classname_abs_xyx2y2").iterdir())
        for score, x1, y1, x2, y2 in rows_of(file)
    ]
    (tmp_path / "found.json").write_text(json.dumps(found))
    for map_type, answer in zip(("11point", "integral"), answers, strict=True):
        options = ["--json", "--metric", "voc", "--iou", iou, "--map-type", map_type]
        _, out, _ = cli("score", folder / "gts_vocpascal_format", "found.json", *options)
        assert json.loads(out) == pytest.approx({"mAP": answer}, abs=1e-6)


@needs_data
@pytest.mark.parametrize(("iou", "answers"), [(0.3, (0.268398, 0.245687)), (0.5, (0.030303, 0.022222))])
def test_the_worked_voc_example_gives_its_published_scores(iou, answers):
    folder, images = DATA / "voc_scoring" / "test_case_1", []
    for file in sorted((folder / "gts").iterdir()):
        found = rows_of(folder / "dets" / file.name)
        boxes = [corners(row[1:]) for row in found]
        images.append(image(list(map(corners, rows_of(file))), boxes, [row[0] for row in found], image_id=file.stem))
    kinds = ("11point", "integral")
    found = [scored(*images, metric="voc", map_type=kind, iou_threshold=iou)["mAP"] for kind in kinds]
    assert found == pytest.approx(answers, abs=1e-6)


@pytest.mark.parametrize("options", [(), ("--metric", "voc"), ("--map-type", "integral")])
def test_the_truth_as_predictions_scores_one_however_untidy(score, options):
    truth, _ = untidy(0)
    del truth["info"]
    truth["images"] = [{**each, "id": f"image-{each['id']}"} for each in truth["images"]]
    truth["annotations"] = [
        {"id": place, "image_id": f"image-{row['image_id']}", "category_id": row["category_id"], "bbox": row["bbox"]}
        for place, row in enumerate(truth["annotations"])
    ]
    found = score(truth, [{**row, "score": 1} for row in truth["annotations"]], *options)
    assert [value for name, value in found.items() if name != "AR1"] == pytest.approx([1] * (1 if options else 11))


@pytest.mark.parametrize(("metric", "name"), [("coco", "AP"), ("voc", "mAP")])
def test_nothing_found_is_zero_and_nothing_to_find_is_undefined(metric, name):
    found = scored(image([BOX]), metric=metric, classwise=True)
    assert found[name] == found["AP/cat"] == 0 and math.isnan(found["AP/dog"])
    assert all(map(math.isnan, scored(image([], [BOX]), metric=metric).values()))
    assert all(map(math.isnan, scored(metric=metric).values()))


def test_an_undefined_score_is_null_and_an_empty_file_scores_zero(score, cli):
    truth, _ = untidy(0)
    truth["annotations"] = [row for row in truth["annotations"] if row["area"] > 32**2]
    found = score(truth, [])
    assert found["AP"] == 0 and found["APs"] is None and found["ARs"] is None
    assert cli("score", "truth.json", "found.json")[1].splitlines()[2:4] == ["AP75   0.0000", "APs    undefined"]


@pytest.mark.parametrize(("metric", "name"), [("coco", "AP"), ("voc", "mAP")])
def test_a_false_alarm_on_an_empty_image_counts_even_if_ids_repeat(metric, name):
    assert scored(image([BOX], [BOX], [0.5]), image([], [BOX], [0.9]), metric=metric)[name] == pytest.approx(0.5)


def test_the_cap_is_honoured():
    boxes = [[20 * place, 0, 20 * place + 15, 15] for place in range(150)]
    raised, usual, low = (scored(image(boxes, boxes), max_detections=cap) for cap in (300, 100, 5))
    assert [raised[name] for name in ("AP", "ARs", "AR300", "AR100")] == pytest.approx([1, 1, 1, 2 / 3])
    assert usual["AP"] == pytest.approx(67 / 101) and low["AR10"] == low["AR5"] == pytest.approx(5 / 150)
    voc = [scored(image(boxes, boxes), metric="voc", map_type="integral", max_detections=cap) for cap in (300, 100)]
    assert [each["mAP"] for each in voc] == pytest.approx([1, 2 / 3])


def test_voc_excuses_difficult_objects_and_counts_a_second_find_as_wrong():
    def integral(*arguments, **facts):
        return scored(image(*arguments, **facts), metric="voc", map_type="integral")["mAP"]

    assert integral([BOX, ELSEWHERE], [BOX], difficult=[1]) == 1
    assert integral([BOX, ELSEWHERE], [ELSEWHERE, ELSEWHERE, BOX], difficult=[1]) == 1
    assert integral([BOX, ELSEWHERE], [ELSEWHERE, ELSEWHERE, BOX]) == pytest.approx((1 + 2 / 3) / 2)
    assert integral([[0, 0, 9, 9]], [[0, 0, 9, 4]]) == 1  # 50 pixels of 100, and only 36 of 81 without the ends.


def test_the_metric_refuses_what_it_cannot_score():
    with pytest.raises(NonFiniteError, match="image 7"):
        scored(image([BOX], [[0, 0, math.nan, 5]], image_id=7))
    with pytest.raises(ConfigError, match="class 2"):
        scored(image([BOX], [BOX], guessed=[2]))
    with pytest.raises(ConfigError, match="iou_threshold"):
        DetectionScores(["cat"], iou_threshold=50)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image_id": 777}, "image ids that the truth lacks: 777"),
        ({"image_id": [1]}, "detection 1 has the image_id"),
        ({"category_id": 1}, "category ids that the truth lacks: 1"),
        ({"bbox": [0, 0, math.nan, 5]}, "detection 1 has the bbox"),
        ({"bbox": [0, 0, 10**400, 5]}, "four finite numbers"),
        ({"bbox": [9, 9, -5, 5]}, "negative size"),
        ({"score": None}, "detection 1 has the score"),
    ],
)
def test_a_bad_detection_is_named(score, change, message):
    truth, found = untidy(0)
    found[1] |= change
    code, err = score(truth, found)
    assert code == 2 and message in err


def test_a_bad_file_or_option_is_named(score):
    truth, found = untidy(0)
    assert "is not JSON" in score(truth, json.dumps(found)[:-9])[1]
    assert "is not JSON" in score(truth, "[" * 100_000)[1]
    assert "is not COCO results" in score(truth, truth)[1]
    assert "has no image_id" in score(truth, [{}])[1]
    assert "for --metric voc" in score(truth, found, "--metric", "coco", "--iou", 0.7)[1]
    assert "format" in score(truth, found, "-o", "fromat=coco")[1]


def test_names_win_over_ids_and_an_id_may_be_text(score):
    truth, found = untidy(0)
    named = [
        {**row, "image_id": str(row["image_id"]), "category_id": 1, "category_name": f"class {row['category_id']}"}
        for row in found
    ]
    assert score(truth, [*named, {**named[0], "category_name": "absent"}]) == score(truth, found)
    assert "absent" in score(truth, [{**named[0], "category_name": "absent"}])[1]


def test_scoring_a_file_does_not_import_torch(score):
    score(*untidy(0))
    program = (
        "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules)); import milepost.cli.main as m"
    )
    command = [sys.executable, "-c", f"{program}; m.main()", "score", "truth.json", "found.json"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.endswith("False\n")
