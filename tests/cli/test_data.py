import gzip
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import box_files
from box_files import picture, put


def test_json_has_rows_types_missing_counts_and_problems(cli, tmp_path):
    (tmp_path / "t.csv").write_text("kind;size\na;1,5\nb;2,5\n?;\na;big\n")
    code, out, _ = cli("data", "t.csv", "--json")
    found = json.loads(out)
    assert (code, found["rows"]) == (0, 4)
    assert found["columns"]["kind"].items() >= {"type": "text", "missing": 1, "common": {"a": 2, "b": 1}}.items()
    assert found["columns"]["size"].items() >= {"type": "number", "missing": 1, "mean": 2}.items()
    assert ["line 5" in problem for problem in found["problems"]] == [True]


def test_a_file_with_no_header_is_still_described(cli, tmp_path):
    (tmp_path / "t.csv").write_text("1,a\n2,b\n3,-\n")
    code, out, _ = cli("data", "t.csv")
    assert code == 0 and "rows: 3" in out and "column_2" in out and "Set `columns`" in out
    options = ("-o", "columns=[n, word]", "-o", "missing=[-, ?]", "-o", "separator=,", "-o", "split=[0, 1]")
    found = json.loads(cli("data", "t.csv", "--json", *options)[1])
    assert (found["columns"]["word"]["missing"], found["problems"]) == (1, [])


def test_users_text_is_neither_markup_nor_terminal_codes(cli, tmp_path):
    (tmp_path / "t.csv").write_text("[bold]x[/oops],n\n\x1b[2J:smile:,1\n")
    code, out, _ = cli("data", "t.csv")
    assert code == 0 and "[bold]x[/oops]" in out and ":smile:" in out and "\x1b" not in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["t.csv"], "t.csv, line 3, has 1 field"),
        (["none.csv"], "does not exist"),
        (["t.csv", "-o", "seperator=;"], "Did you mean separator?"),
        (["t.csv", "-o", "encoding=klingon"], "encoding must be a name"),
        (["t.csv", "-o", "split=[0.8, 0.2]"], "two rising numbers"),
    ],
)
def test_bad_input_exits_2(cli, tmp_path, arguments, message):
    (tmp_path / "t.csv").write_text("a,b\n1,2\n3\n4,5\n")
    code, out, err = cli("data", *arguments)
    assert (code, out) == (2, "") and message in err


def test_it_does_not_import_torch(tmp_path):
    (tmp_path / "t.csv").write_text("a,b\n1,2\n")
    code = "import sys; sys.modules['torch'] = None; from milepost.cli.main import main; main()"
    assert b"rows: 1" in subprocess.check_output([sys.executable, "-c", code, "data", tmp_path / "t.csv"])


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("photos/train", {"kind": "images", "images": 2, "classes": {"ant": 1, "bee": 1}, "longest_side": 64}),
        ("photos", {"kind": "images", "images": 3, "classes": {"ant": 2, "bee": 1}}),
        ("photos/val/ant", {"kind": "images", "images": 1, "classes": {}}),
        ("idx/train-images-idx3-ubyte", {"kind": "images", "images": 2, "classes": {"4": 2}}),
        ("idx", {"kind": "images", "images": 2}),
        ("boxes", {"kind": "detection", "images": 8, "boxes": 8}),
        ("story.txt", {"kind": "text", "lines": 3}),
        ("notes.jsonl.gz", {"kind": "text", "characters": 4}),
        ("tables", {"kind": "table", "rows": 3}),
        ("tabs.txt", {"kind": "table", "rows": 2}),
        ("a.npz", {"kind": "arrays", "examples": 5}),
    ],
)
def test_every_kind_of_set_is_described(cli, path, expected):
    for name in ("photos/train/ant/a.png", "photos/train/bee/b.png", "photos/val/ant/c.png"):
        put(Path(name), picture(name))
    put(Path("idx/train-images-idx3-ubyte"), bytes([0, 0, 8, 3, *[0, 0, 0, 2] * 3, *range(8)]))
    put(Path("idx/train-labels-idx1-ubyte"), bytes([0, 0, 8, 1, 0, 0, 0, 2, 4, 4]))
    box_files.labelme(Path("boxes/train")), box_files.table(Path("boxes/valid"))
    put(Path("story.txt"), "Once, long ago, a post stood.\nIt counted miles.\nThe end, or so.\n")
    put(Path("notes.jsonl.gz"), gzip.compress(b'{"text": "abc"}\n'))
    put(Path("tables/train.csv"), "a,b\n1,2\n3,4\n"), put(Path("tables/test.csv"), "a\n1\n")
    put(Path("tabs.txt"), "a\tb\n1\t2\n3\t4\n")
    np.savez("a.npz", np.zeros((5, 2)), np.ones(5))
    assert json.loads(cli("data", path, "--json")[1]).items() >= expected.items()
    code, out, _ = cli("data", path)
    assert code == 0 and all(name in out for name in expected.get("classes", ()))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '{"x": [1, 2]}', "looks like JSON"),
        ("a.xml", '<?xml version="1.0"?><rows/>', "looks like XML"),
        ("a.arff", "@relation x\n", "ARFF"),
        ("a.txt", '["a","b"]\n["c","d"]\n', "JSON with no text"),
        ("a.zip", b"PK\x03\x04", "looks like a zip archive"),
        ("a.bin", bytes(range(256)), "looks like binary data"),
        ("job.yaml", "task: images\ndata: here\n", "looks like a config"),
        ("sounds/a.wav", b"RIFF", "a folder of 1 .wav files"),
    ],
)
def test_an_unknown_thing_is_not_taken_for_a_table(cli, name, content, message):
    code, out, err = cli("data", put(Path(name), content).parts[0])
    assert (code, out) == (2, "") and message in err


_SHAPES = '{"imagePath": "0.jpg", "shapes": [{"label": "cup", "points": [[1, 1], [9, 9]], "shape_type": "rectangle"}]}'
_BOXES = "filename,class,xmin,ymin,xmax,ymax\n0.jpg,cup,1,1,9,9\n"


@pytest.mark.parametrize(
    ("files", "left_out"),
    [
        ({"@/0.jpg": None, "@/1.jpg": None, "@/_annotations.csv": _BOXES}, "val/1.jpg"),
        ({"@/0.jpg": None, "@/_annotations.csv": "0.jpg,1,1,9,9,cup\n"}, None),
        ({"@/0.jpg": None, "@/0.txt": "0 .5 .5 .2 .2", "@/_darknet.labels": "cup"}, None),
        ({"images/@/0.jpg": None, "images/@/1.jpg": None, "labels/@/0.json": _SHAPES}, "val/1.jpg"),
        ({"@/p/0.jpg": None, "@/q/0.jpg": None, "@/p/0.json": _SHAPES}, "val/q/0.jpg"),
    ],
)
def test_a_root_of_boxes_has_its_splits_and_names_what_it_leaves_out(cli, files, left_out):
    for name, content in files.items():
        for split in ("train", "val"):
            put(Path("set", name.replace("@", split)), content or picture())
    found = json.loads(cli("data", "set", "--json")[1])
    assert (found["kind"], found["classes"], list(found["splits"])) == ("detection", {"cup": 2}, ["train", "val"])
    assert left_out in found["problems"][-1] if left_out else not found["problems"]


def test_json_lines_may_begin_blank_and_be_long(cli):
    put(Path("a.txt"), "\n" + (json.dumps({"text": "a, b" * 2000}) + "\n") * 2)
    assert json.loads(cli("data", "a.txt", "--json")[1])["characters"] == 16_002


def test_a_class_that_training_lacks_is_an_error(cli):
    for name in ("train/a", "train/b", "val/c"):
        put(Path("set", name, "0.jpg"), picture())
    code, out, _ = cli("data", "set")
    assert code == 2 and "which train lacks" in out
