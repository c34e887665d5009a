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
    r"(?: ?(?:Z|UTC|GMT|[-+][0-9:]{2,5}))*)?",
    re.IGNORECASE,
)
_LAST_SHORT_YEAR = 68
"""As in POSIX, 68 is 2068 and 69 is 1969."""


def parse_date(text: str, order: Order) -> datetime.datetime | None:
    """By the clock that it is written in, whatever its time zone. A leading year and a month's name outrank `order`."""
    if short := re.fullmatch(r"([0-9]{4})(?:-([0-9]{2})|([0-9]{2})([0-9]{2}))", text):
        text = f"{short[1]}-{short[2] or short[3]}-{short[4] or 1}"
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
