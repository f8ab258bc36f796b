"""A trace's column of times. The whole column is read in one way, and one that could be read in two is refused."""

import re
from datetime import UTC, datetime
from decimal import Decimal, InvalidOperation
from enum import StrEnum

from dateutil import parser

Cell = tuple[int, str]  # its line's number, and its text


class TimeUnit(StrEnum):
    DAYS = "days"
    S = "s"
    MS = "ms"
    US = "us"
    NS = "ns"


class DateOrder(StrEnum):
    DAY_FIRST = "day-first"
    MONTH_FIRST = "month-first"


_SECONDS = dict(zip(TimeUnit, map(Decimal, ("86400", "1", "1e-3", "1e-6", "1e-9")), strict=True))
_SINCE_1970 = ((10**17, TimeUnit.NS), (10**14, TimeUnit.US), (10**11, TimeUnit.MS))  # the least that each would be
_SPREADSHEET_DAYS = (25_569, 73_051)  # 1970 to 2100
_NUMBER = re.compile(r"[-+]?[\d.,' \xa0\u202f]*\d[.,]?(?:[eE][-+]?\d{1,2})?")
_NO_DATE = datetime(1, 1, 1)


def read_times(cells: list[Cell], unit: TimeUnit | None, order: DateOrder | None) -> list[float]:
    """In seconds from the earliest."""
    times = _from_numbers(cells, unit) if _NUMBER.fullmatch(cells[0][1]) else _from_dates(cells, order)
    return _from_the_earliest(times)


def _from_the_earliest(times: list[Decimal]) -> list[float]:
    earliest = min(times)
    return [round(float(time - earliest), 6) for time in times]


def _from_numbers(cells: list[Cell], unit: TimeUnit | None) -> list[Decimal]:
    numbers = _numbers(cells)
    low, high = min(numbers), max(numbers)
    for (line, text), number in zip(cells, numbers, strict=True):
        if number > 10**8 and "e" in text.lower() and number.as_tuple().exponent not in range(-99, 1):
            raise ValueError(f"line {line}: {text!r} has been rounded; save the times with all their digits")
    if unit is None and _SPREADSHEET_DAYS[0] <= low < _SPREADSHEET_DAYS[1] and high - low < 366:
        line, text = cells[0]
        raise ValueError(f"line {line}: {text!r} may be a spreadsheet's days, or seconds; give --time-unit days or s")
    unit = unit or next((each for least, each in _SINCE_1970 if low >= least), TimeUnit.S)
    return [number * _SECONDS[unit] for number in numbers]


def _numbers(cells: list[Cell]) -> list[Decimal]:
    """With a decimal point or with a decimal comma, whichever fits every cell."""
    readings, problems = [], []
    for point in ".,":
        try:
            readings.append([_number(cell, point) for cell in cells])
        except ValueError as problem:
            problems.append(problem)
    if not readings:
        raise problems[0]
    with_point, with_comma = readings[0], readings[-1]
    if with_point != with_comma:
        line, text = next(cell for cell, one, other in zip(cells, *readings, strict=True) if one != other)
        # A point is taken at its word, unless the rows are in order only if it marks thousands.
        if "," in text or (with_point != sorted(with_point) and with_comma == sorted(with_comma)):
            raise ValueError(f"line {line}: {text!r} may have decimals or thousands; save the times without separators")
    return with_point


def _number(cell: Cell, point: str) -> Decimal:
    line, text = cell
    whole, _, fraction = text.partition(point)
    if re.fullmatch(r"[-+]?[1-9]\d{0,2}(?:[.,' \xa0\u202f]\d{3})+", whole):
        whole = re.sub(r"[^-\d]", "", whole)
    try:
        if _NUMBER.fullmatch(text) and "." not in whole:
            return Decimal(f"{whole}.{fraction}" if fraction else whole)
    except InvalidOperation:
        pass
    raise ValueError(f"line {line}: {text[:40]!r} is not a number like the other times")


def _from_dates(cells: list[Cell], order: DateOrder | None) -> list[Decimal]:
    has_an_order = any(_leading_number(text) for _, text in cells)
    readings, problems = [], []
    for each in [order] if order else list(DateOrder) if has_an_order else [DateOrder.MONTH_FIRST]:
        try:
            readings.append([_moment(cell, each) for cell in cells])
        except ValueError as problem:
            problems.append(problem)
    if not readings:
        raise problems[0]
    if _from_the_earliest(readings[0]) != _from_the_earliest(readings[-1]):
        line, text = next(cell for cell, one, other in zip(cells, *readings, strict=True) if one != other)
        raise ValueError(
            f"line {line}: {text!r} may begin with the day or the month; give --dates day-first or month-first"
        )
    return readings[0]


def _moment(cell: Cell, order: DateOrder) -> Decimal:
    line, text = cell
    leading = _leading_number(text)
    is_day_first = bool(leading) and order is DateOrder.DAY_FIRST
    try:
        moment = parser.parse(text, default=_NO_DATE, dayfirst=is_day_first, tzinfos=_known_offset)
    except (ValueError, OverflowError):
        moment = _NO_DATE
    if moment.year == _NO_DATE.year or not re.search(r"\d[:T]\d", text):
        raise ValueError(f"line {line}: {text[:40]!r} is not seconds, or a time like 2023-11-16 18:17:03 +01:00")
    if leading and leading != (moment.day if is_day_first else moment.month):  # dateutil has swapped the two
        raise ValueError(f"line {line}: {text[:40]!r} is not {order} like the other dates")
    return Decimal(f"{moment.replace(tzinfo=moment.tzinfo or UTC).timestamp():.6f}")


def _leading_number(text: str) -> int | None:
    """Of a date such as 03/04/2023, where it may be the day or the month."""
    match = re.match(r"(?:[A-Za-z]+,? )?(\d\d?)[-/.] ?\d\d?[-/.]", text)
    return int(match[1]) if match else None


def _known_offset(name: str | None, offset: int | None) -> int | None:
    if name and offset is None:
        raise ValueError(f"{name} may stand for several time zones")
    return offset
