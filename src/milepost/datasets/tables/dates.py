"""Dates as people write them. Nothing is read in a locale's way: the order of day and month is always given."""

import datetime
import re
from typing import Literal

Order = Literal["ymd", "dmy", "mdy"]
ORDERS: tuple[Order, ...] = ("ymd", "dmy", "mdy")

_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec".split()  # noqa: SIM905
_PART = rf"([0-9]{{1,4}}|(?:{'|'.join(_MONTHS)})[a-z]{{0,6}})(?:st|nd|rd|th)?"
_DATE = re.compile(
    rf"{_PART}([-/. ]) ?{_PART}(?:\2 ?|, ?){_PART}"
    r"(?:(?:T|,? +)([0-9]{1,2}):([0-9]{2})(?::([0-9]{2})(?:[.,][0-9]+)?)? ?([ap]m)?"
    r"(?: ?(?:Z|UTC|[a-z]{2,4}T|[-+][0-9:]{2,5}))*)?",
    re.IGNORECASE,
)
_NAME, _YEAR = rf"((?:{'|'.join(_MONTHS)})[a-z]{{0,6}})", "((?:1[89]|2[01])[0-9]{2})"
_RESPELLINGS = [
    (re.compile(pattern, re.IGNORECASE), usual)
    for pattern, usual in {
        r"(?:mon|tue|wed|thu|fri|sat|sun)[a-z]{0,6}\.?,? (.*)": r"\1",
        rf"{_NAME} +([0-9]{{1,2}}) ([0-9]{{2}}:.*) {_YEAR}": r"\1 \2 \4 \3",
        r"([0-9]{4})([0-9]{2})([0-9]{2})T([0-9]{2})([0-9]{2})([0-9]{2})(.*)": r"\1-\2-\3 \4:\5:\6\7",
        r"([0-9]{4})([0-9]{2})([0-9]{2})": r"\1-\2-\3",
        r"([0-9]{4})[年년] ?([0-9]{1,2})[月월] ?([0-9]{1,2})[日일](.*)": r"\1-\2-\3\4",
        r"([0-9]{4}):([0-9]{2}):([0-9]{2})( .*)": r"\1-\2-\3\4",
        rf"([0-9]{{1,2}}){_NAME}([0-9]{{2,4}})(?:[: ](.*))?": r"\1-\2-\3 \4",
        r"([0-9]{4})(?:[-/]([0-9]{2})|年([0-9]{1,2})月)": r"\1-\2\3-1",
        rf"(?:([0-9]{{2}})/|{_NAME}[-/ ]){_YEAR}": r"\3-\1\2-1",
        rf"Q([1-4])[-/ ]?{_YEAR}": r"\2Q\1",
    }.items()
]
"""Other forms, as one that `_DATE` reads. A month or a quarter stands for its first day."""
_LAST_SHORT_YEAR = 68
"""As in POSIX, 68 is 2068 and 69 is 1969."""


def parse_date(text: str, order: Order) -> datetime.datetime | None:
    """By the clock that it is written in, whatever its time zone. A leading year and a month's name outrank `order`."""
    for pattern, usual in _RESPELLINGS:
        if other := pattern.fullmatch(text):
            text = other.expand(usual).rstrip()
    if quarter := re.fullmatch(rf"{_YEAR}[- ]?[Qq]([1-4])", text):
        text = f"{quarter[1]}-{3 * int(quarter[2]) - 2}-1"
    if not (found := _DATE.fullmatch(text)):
        return None
    first, mark, second, third, hour, minute, seconds, half = found.groups()
    if first.isalpha() or second.isalpha() or len(first) == 4:
        order = "mdy" if first.isalpha() else "ymd" if len(first) == 4 else "dmy"
    elif order == "ymd" or (mark in ". " and len(third) < 4 and len(first + second) < 4):  # Such as version 1.2.10.
        return None
    parts = dict(zip(order, (first, second, third), strict=True))
    try:
        month = _MONTHS.index(parts["m"][:3].lower()) + 1 if parts["m"].isalpha() else int(parts["m"])
        year, hours = int(parts["y"]), int(hour or 0)
        year += 0 if len(parts["y"]) == 4 else 2000 if year <= _LAST_SHORT_YEAR else 1900
        hours = hours % 12 + 12 * (half.lower() == "pm") if half else hours
        date = datetime.datetime(year, month, int(parts["d"]), hours, int(minute or 0), int(seconds or 0))
    except ValueError:
        return None
    return date if len(parts["y"]) in (2, 4) else None


def days_of(date: datetime.datetime) -> float:
    return (date - datetime.datetime(1970, 1, 1)) / datetime.timedelta(1)
