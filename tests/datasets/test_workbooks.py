import datetime
import zipfile

import pytest
import xlsxwriter

from milepost.datasets.tables import TableOptions, open_table
from milepost.errors import ConfigError


def workbook(path, **sheets):
    with xlsxwriter.Workbook(path, {"default_date_format": "dd/mm/yy"}) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for place, row in rows.items():
                sheet.write_row(place, row)
    return path


def test_cells_keep_their_values_below_a_title(tmp_path, caplog):
    rows = {"B1": ["Report"], "B3": ["code", "size", "day", "note"]}
    rows |= {"B4": ["007", 1.2345678901234e-7, datetime.date(2024, 2, 1), 'a, "b"'], "B5": ["010", 1234, None, "c"]}
    path = workbook(tmp_path / "a.xlsx", first=rows, second={"A1": ["x", "y"], "A2": [1, 2]})
    (chunk,) = open_table(path).read(["size"], ["code", "day", "note"])
    assert chunk.numbers["size"].ravel().tolist() == [1.2345678901234e-7, 1234]
    assert [texts.strings() for texts in chunk.texts.values()] == [["007", "010"], ["2024-02-01", ""], ['a, "b"', "c"]]
    assert "only the first is read" in caplog.text
    assert open_table(path, TableOptions(sheet="second")).columns == ["x", "y"]


def test_a_far_cell_and_a_damaged_sheet_are_refused(tmp_path):
    with pytest.raises(ConfigError, match="may span 20,000,000"):
        open_table(workbook(tmp_path / "a.xlsx", first={"A1": ["x"], "XFD1000000": [1]}))
    with zipfile.ZipFile(tmp_path / "b.xlsx", "w") as archive:
        archive.writestr("xl/workbook.xml", "<workbook")
    with pytest.raises(ConfigError, match="damaged workbook"):
        open_table(tmp_path / "b.xlsx")
