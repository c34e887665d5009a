"""What a config asks about tables: a folder's splits, a hold-out that spares rare classes, and shared rows."""

import itertools
from typing import Any

import numpy as np

from milepost.datasets.splits import JSON_LINES, TABLES, file_splits, split_mix
from milepost.datasets.tables import Table, TableOptions, open_table, plain_text, profile
from milepost.notices import muted
from milepost.spec.sets import Options, Sets, Splits
from milepost.tasks.tabular import inference
from milepost.tasks.tabular.columns import looked_up, text_hash

_NEARLY_ALL = 0.99
_LARGE = 2500


def _opened(path: Any, options: Options, **changes: Any) -> Table:
    own = {key: item for key, item in options.items() if key not in ("label_map", "edition", "compared")}
    return open_table(path, TableOptions.from_mapping(own | changes))


class TableSets(Sets):
    noun = "rows"
    always_held_out = True

    def splits(self, path: Any, options: Options) -> Splits:
        return file_splits(path, options, TABLES) or file_splits(path, options, JSON_LINES)

    def share(self, path: Any, options: Options, usual: float) -> float:
        """Half the usual share of a large table is enough to choose a checkpoint by, and the rest trains."""
        rows = itertools.accumulate(chunk.rows for chunk in _opened(path, options).read())
        return usual / 2 if any(count >= _LARGE for count in rows) else usual

    def hold_out(self, path: Any, options: Options, settings: Options) -> Options:
        """The first row of each class that the seed would keep out of training goes into it."""
        with muted(True):
            whole = _opened(path, options, split=None)
            if (label := whole.find(str(settings.get("label")))) is None:
                return {}
            column = profile(whole, columns=[label]).columns[label]
            if inference.is_regression(settings, label, column) or len(column.counts) > inference.MOST_CLASSES:
                return {}
            training = _opened(path, options)
            lacking = column.counts.keys() - profile(training, columns=[label]).columns[label].counts.keys()
            firsts, start = dict[str, int](), 0
            for chunk in whole.read(texts=[label]) if lacking else ():
                for row, text in enumerate(chunk.texts[label].strings(), start):
                    if text in lacking:
                        firsts.setdefault(text, row)
                start += chunk.rows
        return {"split_first": sorted(firsts.values())} if firsts else {}

    def compared_by(self, path: Any, options: Options) -> Options:
        """Without the ids, unless rows would then be equal by chance."""
        table = _opened(path, options)
        ids = inference.ids_in(table)
        rest = {"compared": [name for name in table.columns if name not in ids]}
        rows = self.identities(path, {**options, **rest}) if ids and rest["compared"] else []
        return rest if not ids or (rows and len(set(rows)) >= _NEARLY_ALL * len(rows)) else {}

    def identities(self, path: Any, options: Options) -> list[int]:
        table, found = _opened(path, options), list[int]()
        names = options.get("compared", table.columns)
        for chunk in table.read(texts=names):
            mixed = np.zeros(chunk.rows, np.uint64)
            for name in sorted(names, key=lambda name: plain_text(name).casefold()):
                mixed = split_mix(mixed + looked_up(chunk, name, text_hash, np.uint64).sum(1, dtype=np.uint64))
            found += mixed.tolist()
        return found
