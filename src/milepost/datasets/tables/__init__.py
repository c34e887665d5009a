"""Tables from delimited text, Parquet, DataFrames and dicts of arrays, read a chunk at a time. Needs no torch."""

from milepost.datasets.tables.cells import Texts, plain_text
from milepost.datasets.tables.headers import NoHeaderError
from milepost.datasets.tables.options import TableOptions
from milepost.datasets.tables.profiles import ColumnProfile, Profile, profile
from milepost.datasets.tables.table import Chunk, Table, open_table

__all__ = [
    "Chunk",
    "ColumnProfile",
    "NoHeaderError",
    "Profile",
    "Table",
    "TableOptions",
    "Texts",
    "open_table",
    "plain_text",
    "profile",
]
