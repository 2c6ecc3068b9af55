"""Dates and times in a prompt, and which of them only say when it was written."""

from __future__ import annotations

import re
from datetime import UTC, datetime

_MONTH = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sep(?:t|tember)?"
    r"|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)\.?"
)
_DAY, _YEAR = r"\d\d?(?:st|nd|rd|th)?", r"(?:,? \d{4})?"
DATE = re.compile(
    r"\b(?:\d{4}[-/.]\d\d?[-/.]\d\d?t?|\d\d?[-/.]\d\d?[-/.]\d{4}|(?:mon|tues|wednes|thurs|fri|satur|sun)day"
    rf"|{_MONTH} \d{{4}}|{_MONTH} +{_DAY}\b{_YEAR}|{_DAY} (?:of )?{_MONTH}{_YEAR})"
    r"|(?<!\d)\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?:z|[-+]\d\d:?\d\d| ?[ap]m\b)?",
    re.IGNORECASE,
)
_TIME = re.compile(r"(\d+):(\d+)")
_NAME = re.compile(r"\b[a-z]{3,}")
_NUMBER = re.compile(r"\d+")
_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec"
_WEEKDAYS = "mon tue wed thu fri sat sun"
_RECENT_MINUTES = 60
_ZONES = None, UTC


def is_now(text: str, now: float) -> bool:
    """Whether a match of `DATE`, in lower case, is today, or a time in the last hour, here or in UTC."""
    return any(_names(text, datetime.fromtimestamp(now, zone)) for zone in _ZONES)


def _names(text: str, now: datetime) -> bool:
    if time := _TIME.match(text):
        hour = int(time[1]) % 12 + 12 * text.endswith("pm") if text.endswith("m") else int(time[1])
        return (60 * (now.hour - hour) + now.minute - int(time[2])) % (24 * 60) < _RECENT_MINUTES
    numbers = sorted(map(int, _NUMBER.findall(text)))
    if (name := _NAME.search(text)) is None:
        return numbers == sorted([now.year, now.month, now.day])
    is_named = name[0][:3] in (_MONTHS.split()[now.month - 1], _WEEKDAYS.split()[now.weekday()])
    return is_named and {now.day, now.year}.issuperset(numbers)
