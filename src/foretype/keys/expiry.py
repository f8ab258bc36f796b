"""When a key expires, as people write it."""

import re
import warnings
from datetime import UTC, datetime

from dateutil import parser

_DEFAULTS = datetime(2000, 1, 1), datetime(2004, 3, 2)


def parse_expiry(text: str) -> datetime:
    """A date alone means its start, and a time without an offset is in UTC. Raises ValueError."""
    text = text.strip()
    shown = repr(text[:40])
    day_orders = [False] if re.match(r"\d{4}", text) else [False, True]
    try:
        with warnings.catch_warnings(action="error", category=parser.UnknownTimezoneWarning):
            # A part that the text lacks is taken from the default, so it shows as a difference between the readings.
            readings = [
                [parser.parse(text, default=each, dayfirst=order) for each in _DEFAULTS] for order in day_orders
            ]
            moment = readings[0][0]
            in_utc = moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC)
    except (ValueError, OverflowError, parser.UnknownTimezoneWarning):
        raise ValueError(f"expires is {shown}, not a date such as 2030-01-31 or 2030-01-31T18:00:00+01:00") from None
    if moment != readings[0][1]:
        raise ValueError(f"expires is {shown}, which lacks its year, month or day")
    if moment != readings[-1][0]:
        raise ValueError(f"expires is {shown}, whose day and month could be swapped; write it as YYYY-MM-DD")
    return in_utc
