import csv
import datetime
import gzip
import io
import os
import random
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch

from milepost.datasets.splits import uniform
from milepost.datasets.tables import TableOptions, decoding, open_table, plain_text, profile, profiles
from milepost.errors import ConfigError

HEADER = ["kind", "zip", "length", "mass"]
ROWS = [
    ["Adélie", "01234", "39.1", "3750"],
    ["Gentoo", "98765", "", "950"],
    ["Adélie", "00501", "-0.25", "1234567"],
    ["Chinstrap", "", "1040.5", "4200"],
]
CLEAN = {
    "length": [39.1, None, -0.25, 1040.5],
    "mass": [3750, 950, 1234567, 4200],
    "kind": ["Adélie", "Gentoo", "Adélie", "Chinstrap"],
    "zip": ["01234", "98765", "00501", None],
}


def text_of(rows=(HEADER, *ROWS), separator=",", **dialect):
    out = io.StringIO()
    csv.writer(out, delimiter=separator, lineterminator="\n", **dialect).writerows(rows)
    return out.getvalue()


def formatted(marks, separator):
    def number(cell):
        return cell and f"{float(cell):,}".removesuffix(".0").translate(str.maketrans(",.", marks))

    return text_of([HEADER, *([*row[:2], *map(number, row[2:])] for row in ROWS)], separator)


def read(table, numbers=(), texts=(), **more):
    found = {name: [] for name in (*numbers, *texts)}
    for chunk in table.read(numbers, texts, **more):
        for name in numbers:
            found[name] += [None if np.isnan(value) else value for value in chunk.numbers[name][:, 0].tolist()]
        for name in texts:
            values = [*chunk.texts[name].values, None]
            found[name] += [values[code] for code in chunk.texts[name].codes[:, 0]]
    return found


def read_all(table):
    return read(table, ["length", "mass"], ["kind", "zip"])


@pytest.fixture
def table(tmp_path):
    def make(content, expect=(), layout=(), **options):
        (tmp_path / "t.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return open_table(tmp_path / "t.csv", TableOptions(**options), expect=expect, layout=layout)

    return make


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(decoding, "BLOCK_BYTES", 512)


TEXT, BODY = text_of(), text_of(ROWS)
VARIANTS = {
    "clean": TEXT,
    "tabs": text_of(separator="\t"),
    "pipes": text_of(separator="|"),
    "spaces": text_of([HEADER, *([cell or "NA" for cell in row] for row in ROWS)], " ").replace(" ", "   "),
    "decimal commas": formatted(".,", ";"),
    "quoted decimal commas": formatted(" ,", ","),
    "thousands": formatted(",.", ","),
    "swiss": formatted("'.", ";"),
    "money": TEXT.replace("3750", '"$3,750.00"').replace("-0.25", "(0.25)").replace("39.1", "3910%"),
    "bom": TEXT.encode("utf-8-sig"),
    "utf-16": TEXT.encode("utf-16"),
    "utf-16 with no mark": TEXT.encode("utf-16-be"),
    "gzip": gzip.compress(TEXT.encode()),
    "crlf": TEXT.replace("\n", "\r\n"),
    "cr": TEXT.replace("\n", "\r"),
    "no last newline": TEXT.rstrip(),
    "decomposed": TEXT.replace("é", "e\u0301"),
    "header spelling": " Kind ,ZIP, Length,Mass\n" + BODY,
    "titles": "Penguins, 2024\nSource: a survey\n\n" + TEXT,
    "padded titles": "Penguins,,,\nExported,2024-01-01,,\n,,,\n" + TEXT,
    "sep line": "sep=;\n" + text_of(separator=";"),
    "units": text_of([HEADER, ["", "", "mm", "g"], *ROWS]),
    "total": TEXT + "Total,,1079.35,1243467\n",
    "blank rows": TEXT.replace("\n", "\n\n,,,\n  \n"),
    "all quoted": text_of(quoting=csv.QUOTE_ALL),
    "spaces before quotes": text_of(quoting=csv.QUOTE_ALL).replace(",", ", "),
    "trailing separators": TEXT.replace("\n", ",\n"),
    "trailing separators below": "kind,zip,length,mass\n" + BODY.replace("\n", ",\n"),
    "markers": TEXT.replace(",,950", ", ?,950").replace(",,1040", ",NA,1040"),
    "joined files": text_of([HEADER, *ROWS[:2]]) + "\ufeff" + text_of([HEADER, *ROWS[2:]]),
    "other order": text_of([row[::-1] for row in (HEADER, *ROWS)]),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_an_ordinary_file_reads_as_the_clean_one(table, variant):
    opened = table(VARIANTS[variant])
    assert read_all(opened) == CLEAN
    found = profile(opened)
    assert (found.rows, found.problems, len(found.columns)) == (4, [], 4)
    assert [found.columns[opened.find(name)].kind for name in HEADER] == ["text", "text", "number", "number"]


@pytest.mark.parametrize(
    ("content", "message", "options"),
    [
        (TEXT.encode("cp1252"), "line 2, is not UTF-8.*'Adélie.*cp1252.*`encoding`", {"encoding": "cp1252"}),
        (TEXT.encode("gb18030"), "line 2, is not UTF-8.*Adélie[^']*' in gb18030", {"encoding": "gb18030"}),
        (BODY, "no header: line 1.*`columns`", {"columns": HEADER}),
        ("|junk\n" + BODY.replace(",", ", "), "no header: line 2", {"columns": HEADER}),
        (TEXT + "\nSource: a survey\n", "line 7, has 1 field where the table has 4.*skip_footer", {"skip_footer": 1}),
        (TEXT.replace(",,950", ",-,950"), "line 3, column 'length': '-' is not a number", {"missing": ["-"]}),
        ("a,b,c,d\n" + BODY, "no column 'length'. Its columns are 'a', 'b'", {"columns": HEADER, "header": True}),
    ],
)
def test_a_refusal_names_the_option_that_reads_the_file(table, content, message, options):
    with pytest.raises(ConfigError, match=message):
        read_all(table(content))
    assert read_all(table(content, **options)) == CLEAN


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TEXT.replace(",950", ""), "t.csv, line 3, has 3 fields where the table has 4"),
        (TEXT.replace("39.1", "39,1"), "line 2, has 5 fields"),
        (TEXT.replace("Gentoo", '"Gen\n\ntoo"').replace("4200", "4200,"), "line 7, has 5 fields"),
        (TEXT.replace("\n", ",7\n").replace("mass,7", "mass"), "line 2, has 5 fields where the table has 4"),
        (TEXT.replace("Gentoo", '"Gentoo'), "line 3, opens a quote"),
        (TEXT.replace("950", "inf"), "line 3, column 'mass': 'inf' is not finite"),
        (TEXT.replace("39.1", '"39,1"'), "line 2, column 'length': '39,1'.*`decimal`"),
        (TEXT.replace("zip", "mass"), "two columns named 'mass'"),
        (TEXT.replace("zip", "Mass").replace("mass", "MASS"), "'mass' could be any of"),
        ("kind,zip,length,mass\n", "has no rows"),
        ("\n\n", "is empty"),
        (gzip.compress(TEXT.encode())[:-12], "cut short"),
        (b"PK\x03\x04", "Excel workbook"),
        (b"PAR1\x15\x00", "Parquet file that is cut short"),
        pytest.param("a," * 20_000, "20,001 columns", id="wide"),
        pytest.param("a\n" + "x" * 5_000_000, "line 2, is longer than", id="long"),
    ],
)
def test_bad_input_names_its_place(table, content, message):
    with pytest.raises(ConfigError, match=message):
        read_all(table(content))


@pytest.mark.parametrize("content", ['x,y\n"1,234",a\n', "x;y\n1.234;a\n", "x\ty\n1.234\ta\n950\tb\n"])
def test_an_ambiguous_number_is_never_guessed(table, content):
    with pytest.raises(ConfigError, match=r"line 2, column 'x': '1.234' is ambiguous.*`decimal`"):
        read(table(content), ["x"])
    assert {read(table(content, decimal=mark), ["x"])["x"][0] for mark in ".,"} == {1.234, 1234}


@pytest.mark.parametrize(("last", "first"), [("1;2,5", 1234), ("1;2.5", 1.234), ("1.234.567;2", 1234)])
def test_the_last_line_can_decide_the_first_number(table, small_blocks, last, first):
    assert read(table("x;y\n" + "1.234;1\n" * 200 + last), ["x"])["x"][0] == first


def test_a_file_with_no_header_takes_the_training_files_order(table, caplog):
    layout = [HEADER, HEADER[1:]]
    assert read_all(table(BODY, layout=layout)) == CLEAN
    assert "has no header" in caplog.text
    assert read(table(text_of([ROWS[0][1:]]), layout=layout), ["mass"]) == {"mass": [3750]}
    with pytest.raises(ConfigError, match="no header"):  # A stray separator, or a last column with no values?
        table("01234,39.1,3750,\n", layout=layout)


def test_a_first_row_with_gaps_is_no_title(table):
    assert read(table("Gentoo,,,\n" + BODY, columns=HEADER), texts=["kind"])["kind"] == ["Gentoo", *CLEAN["kind"]]
    with pytest.raises(ConfigError, match="line 1, has 3 fields"):
        read_all(table("Emperor,1,2\n" + BODY, columns=HEADER))


def test_expected_names_find_a_header_that_looks_like_values(table):
    assert table("made by,me,today\nlabel,10,20\na,1,2\nb,3,4\n", expect=["label"]).columns == ["label", "10", "20"]


def test_stray_quotes_never_join_rows_silently(table):
    content = 'text\tlabel\n"So it\t1\ngoes"\t0\n5" nail\t1\n'
    with pytest.raises(ConfigError, match="line 2, opens a quote that joins 2 lines"):
        read(table(content), texts=["text"])
    assert read(table(content, quotes=False), texts=["text"])["text"] == ['"So it', 'goes"', '5" nail']
    assert read(table(content, quotes=True), texts=["text"])["text"] == ["So it\t1\ngoes", '5" nail']


@pytest.mark.parametrize("separator", ",;\t")
def test_quoting_and_lines_agree_with_the_csv_module_across_blocks(table, small_blocks, separator):
    draw = random.Random(0)
    rows = [[str(n), *("x" + "".join(draw.choices('aé,;\t"\n ', k=5)) + "x" for _ in "ab")] for n in range(300)]
    content = text_of([["n", "a", "b"], *rows], separator)
    opened = table(content.replace("\n", "\r\n").encode("utf-16"), quotes=True)
    assert list(map(list, zip(*read(opened, texts=["n", "a", "b"]).values(), strict=True))) == rows
    *_, last = opened.read(["n"], [])
    assert last.place(last.rows - 1) == f"t.csv, line {content[: content.index('299')].count(chr(10)) + 1}"


def test_verbatim_columns_keep_their_spelling(table):
    content = "label,x\nNone,1\nTRUE,2\n,3\n3.0,4\n"
    assert read(table(content), texts=["label"])["label"] == [None, "true", None, "3"]
    assert read(table(content), texts=["label"], verbatim=["Label"])["label"] == ["None", "TRUE", None, "3.0"]
    assert [plain_text(value) for value in (" TRUE", 3.0, "3.0", "1.10", b"a")] == ["true", "3", "3", "1.10", "a"]


def test_every_source_gives_the_same_rows_and_profile(table, tmp_path):
    columns = {name: CLEAN[name] for name in HEADER}
    frame = pl.DataFrame(columns)
    frame.write_parquet(tmp_path / "t[1].parquet")
    arrays = {name: np.array(values, object) for name, values in columns.items()}
    arrays |= {"kind": np.char.encode(CLEAN["kind"]), "mass": torch.tensor(CLEAN["mass"])}
    pandas = pd.DataFrame(columns)
    categories = frame.cast({"kind": pl.Categorical}), pandas.astype({"kind": "category"})
    for source in (columns, arrays, frame, pandas, pandas.convert_dtypes(), *categories, tmp_path / "t[1].parquet"):
        assert read_all(open_table(source)) == CLEAN
        assert profile(open_table(source)) == profile(table(TEXT))


def test_typed_values_have_one_spelling():
    columns = {"id": [2**60 + 1, None], "flag": [True, False], "x": [3.0, 0.1], "text": ["NA", ""]}
    columns["day"] = [datetime.datetime(2024, 1, 2), None]
    wanted = {"id": [str(2**60 + 1), None], "flag": ["true", "false"], "x": ["3", "0.1"], "text": ["NA", None]}
    for source in (columns, pl.DataFrame(columns).cast({"x": pl.Float32})):
        assert read(open_table(source), texts=columns) == wanted | {"day": ["2024-01-02", None]}
    assert read(open_table({"x": [-999, 1]}, TableOptions(missing=["-999"])), ["x"]) == {"x": [None, 1]}


def test_lists_are_padded():
    columns = {"ids": [[3, 4], [], [5]], "words": [["a"], None, ["b", "a"]], "grid": np.eye(3)}
    for source in (columns, pl.DataFrame(columns)):
        (chunk,) = open_table(source).read(["ids", "grid"], ["ids", "words"])
        np.testing.assert_equal(chunk.numbers, {"ids": [[3, 4], [np.nan] * 2, [5, np.nan]], "grid": np.eye(3)})
        assert chunk.texts["ids"].values == ["3", "4", "5"]
        assert chunk.texts["words"].codes.tolist() == [[0, -1], [-1, -1], [1, 0]]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"x": [1, 2], "y": [1]}, "differ in length"),
        ({"x": "text"}, "one entry a row"),
        ({"x": [{}]}, "values of the type dict"),
        ({"x": [b"\xff"]}, "not UTF-8"),
        ({"x": [1, "two"]}, "index 1, column 'x': 'two' is not a number"),
        ({"x": np.array([1, np.inf])}, "index 1.*not finite"),
        ([1], "must be a path"),
        ("no-such-*.csv", "no file matches"),
    ],
)
def test_bad_sources_are_refused(source, message):
    with pytest.raises(ConfigError, match=message):
        read(open_table(source), ["x"])


def test_a_split_depends_only_on_the_seed_and_the_row(tmp_path, small_blocks):
    # SplitMix64's published first output for the seed 0.
    assert uniform(0, 0, 1)[0] == (0xE220A8397B1DCDAF >> 11) / 2**53
    (tmp_path / "a.csv").write_text("n,m\n" + "".join(f"{n},0\n" for n in range(400)))
    (tmp_path / "b.csv").write_text("M;N\n" + "".join(f"0;{n}\n" for n in range(400, 1000)))

    def kept(source, split, seed=0):
        return read(open_table(source, TableOptions(split=split, split_seed=seed)), ["n"])["n"]

    train, held = (kept(tmp_path / "*.csv", split) for split in ([0, 0.8], [0.8, 1]))
    assert sorted(train + held) == list(range(1000)) and 160 < len(held) < 240
    assert held == kept({"n": np.arange(1000)}, [0.8, 1]) != kept({"n": np.arange(1000)}, [0.8, 1], seed=1)
    words = profile(open_table({"n": [f"w{n}" for n in range(1000)]}, TableOptions(split=[0.8, 1])))
    assert set(words.columns["n"].counts) == {f"w{n:.0f}" for n in held}


def test_a_profile_is_right_and_does_not_depend_on_chunks(table, monkeypatch):
    monkeypatch.setattr(profiles, "MOST_SAMPLE", 100)
    values = np.random.default_rng(0).normal(1e6, 3, 5000)
    whole = profile(table(text_of([["id", "x"], *enumerate(values.tolist())]))).columns
    parts = profile(open_table({"id": np.arange(5000), "x": values})).columns
    assert whole == parts and np.array_equal(whole["x"].sample, parts["x"].sample) and len(whole["x"].sample) == 100
    assert (whole["x"].mean, whole["x"].std) == pytest.approx((values.mean(), values.std()), rel=1e-9)
    assert whole["id"].ascending and whole["id"].whole and not whole["x"].ascending and not whole["x"].whole


def test_counts_keep_the_most_frequent_values(monkeypatch):
    monkeypatch.setattr(profiles, "MOST_COUNTS", 50)
    column = profile(open_table({"x": [f"w{n}" if n % 4 else "usual" for n in range(4000)]})).columns["x"]
    assert column.capped and len(column.counts) == 50 and column.counts["usual"] == 1000


@pytest.mark.parametrize(
    ("values", "kind", "problem"),
    [
        ([*range(30), "thirty"], "number", "line 32, column 'x': 'thirty' is not a number"),
        ([*range(30), *["unknown"] * 30], "number", "has 29 more"),
        ([0, 1, 2, "3+"] * 5, "text", None),
        (["2024-01-02", "2024-02-03"], "text", None),
        (["True", "False"], "text", None),
        (["Male", "Male", "MALE"], "text", "both 'Male' (2) and 'MALE' (1)"),
        ([f"{n}.5 mm" for n in range(20)], "text", "have units"),
        (["", "NA"], "empty", "no values"),
    ],
)
def test_kinds_and_problems(table, values, kind, problem):
    found = profile(table(text_of([["x", "y"], *([value, 1] for value in values)])))
    assert found.columns["x"].kind == kind
    assert [problem in text for text in found.problems] == ([True] if problem else [])


@pytest.mark.skipif(not os.environ.get("MILEPOST_DATA"), reason="MILEPOST_DATA is not set")
def test_adult_reads_as_pandas_reads_it():
    path, names = Path(os.environ["MILEPOST_DATA"], "adult/adult.test"), [f"c{n}" for n in range(15)]
    frame = pd.read_csv(path, names=names, skiprows=1, skipinitialspace=True, na_values="?")
    found = profile(open_table(path, TableOptions(columns=names)))
    assert (found.rows, found.problems) == (16_281, [])
    for name, column in found.columns.items():
        assert column.counts == Counter(map(str, frame[name].dropna()))
        assert (column.kind == "number") == (frame[name].dtype.kind == "i")


PEAK = """
import sys, psutil
from milepost.datasets.tables import open_table
chunks = open_table(sys.argv[1]).read(["x"], ["word"])
sizes = [psutil.Process().memory_info().rss for chunk in chunks]
print(max(sizes[: len(sizes) // 4]), max(sizes))
"""


def test_peak_memory_does_not_grow_with_the_file(tmp_path):
    rows = "".join(f"{n}.5,w{n % 100},{'-' * 90}\n" for n in range(10_000)).encode()
    (tmp_path / "big.csv.gz").write_bytes(gzip.compress(b"x,word,rest\n") + gzip.compress(rows) * 200)
    printed = subprocess.check_output([sys.executable, "-c", PEAK, tmp_path / "big.csv.gz"])
    after_a_quarter, at_the_end = map(int, printed.split())
    assert at_the_end - after_a_quarter < len(rows) * 200 / 5
