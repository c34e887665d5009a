import json
import subprocess
import sys

import pytest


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
