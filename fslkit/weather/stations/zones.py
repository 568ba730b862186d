"""Which zone a file's clock keeps, and from that clock to UTC."""

import datetime as dt
import functools
import re
import zoneinfo
from collections.abc import Callable

import numpy as np
import pandas as pd

from fslkit._support.messages import unknown
from fslkit.weather.stations.dates import DAY, offset_seconds

_ASK_FOR_ZONE = 'Give timezone (--timezone), as in timezone="Europe/Amsterdam" or "UTC+01:00".'
# Marks that say something of the clock, but not where it is.
_STANDARD = (
    r"lst|(local ?)?(standard|winter|normal) ?(time|zeit|tijd)|(no|without) (dst|daylight)|"
    r"([ecmpahn]|ak|nz|a[ecw]|j)st|[cew]et|mez"
)
_SUMMER = r"([ecmpanl]|ak|nz|a[ec])dt|[cew]est|mesz|bst"
VAGUE_ZONE = f"{_STANDARD}|{_SUMMER}|local|lt|ist"


@functools.cache
def find_zone(name: str) -> dt.tzinfo:
    fixed = name.strip().lower() in ("utc", "gmt", "z") or re.search(r"[+−-] ?\d", name)
    if fixed and not np.isnan(seconds := offset_seconds(name)):
        return dt.timezone(dt.timedelta(seconds=seconds))
    names = {known.lower(): known for known in zoneinfo.available_timezones()}
    if name.strip().lower() not in names:
        message = unknown("time zone", name, names.values(), listing=False)
        raise ValueError(f"{message} {_ASK_FOR_ZONE}")
    return zoneinfo.ZoneInfo(names[name.strip().lower()])


def stated_zone(texts: list[str]) -> str:
    """The first zone that these texts mention, be it only "local"."""
    exact = r"(?<![a-z])(?:utc|gmt)(?: ?[+−-] ?\d\d?(?::?\d\d)?|(?![a-z]))|^[+-]\d\d:?\d\d$|^z$"
    region = r"\b(?:africa|america|asia|atlantic|australia|europe|indian|pacific|us)/[\w/-]+"
    vague = rf"\b({VAGUE_ZONE})\b(.*\b({VAGUE_ZONE})\b)?"  # all of "local time, CET/CEST"
    for pattern in (region, exact, vague, r"time ?zone\W+\w+"):
        for text in texts:
            if found := re.search(pattern, text.strip(), re.IGNORECASE):
                return found[0].replace("/", " or ") if pattern == vague else found[0]
    return ""


def title_zone(lines: list[str]) -> str:
    """The zone that the lines above the header give. One with a date tells of the export."""
    about_time = re.compile(r"(?i)\btime(s|stamps?)?\b|zone|\bzeit|zeit\b|\b(tz|utc|gmt)\b")
    return stated_zone([t for t in lines if about_time.search(t) and not re.search(r"\d{4}\b", t)])


def is_exact(zone: str) -> bool:
    return bool(re.search(r"(?i)/|^(utc|gmt|z$|[+-])", zone))


def choose_zone(stated: str, asked: str | None) -> tuple[str, str]:
    """The file's zone, else the user's, else UTC; and a sentence that says which."""
    if is_exact(stated):
        unused = f", so timezone={asked!r} is not used" if asked and asked != stated else ""
        return stated, f"The file's times are in {stated}{unused}."
    if asked:
        return asked, f"Took the times to be in {asked}, as asked."
    if stated:
        raise ValueError(f"Its times are in {stated!r}, which is no exact zone. {_ASK_FOR_ZONE}")
    return "UTC", "The times have no zone; assumed UTC."


def to_utc(
    seconds: np.ndarray, zone: str, marks: str, at: Callable[[int], str], notes: list[str]
) -> np.ndarray:
    """Convert one station's times, NaN where that cannot be done. `marks` may rule out summer."""
    info = find_zone(zone)
    if isinstance(info, dt.timezone):
        return seconds - info.utcoffset(None).total_seconds()
    utc, skipped = _civil_to_utc(seconds, info)
    standard, summer = (re.search(rf"(?i)\b({words})\b", marks) for words in (_STANDARD, _SUMMER))
    # People also write CET for clocks that do change, and then the rows jump with them.
    if standard and not summer and _regular_steps(utc) <= _regular_steps(seconds):
        notes.append(f"The times are marked {standard[0]!r}, so they have no summer hour.")
        days, places = np.unique(seconds // DAY, return_inverse=True)
        return seconds - np.array([_standard_offset(info, day) for day in days])[places]
    if skipped.any():
        row = int(np.argmax(skipped))
        raise ValueError(
            f"{at(row)} has {pd.Timestamp(seconds[row], unit='s')}, which clocks in {zone} skipped."
            ' If the station ignores summer time, give a fixed timezone such as "UTC+01:00".'
        )
    return utc


def _regular_steps(seconds: np.ndarray) -> int:
    return max(pd.Series(seconds).diff().value_counts(), default=0)


def _standard_offset(info: dt.tzinfo, day: float) -> float:
    date = dt.datetime(1970, 1, 1) + dt.timedelta(days=day)
    zero = dt.timedelta(0)
    # The zone database calls Ireland's summer standard, and gives its winter a negative shift.
    winter = min(info.dst(date.replace(month=1)) or zero, zero)
    return ((info.utcoffset(date) or zero) - (info.dst(date) or zero) + winter).total_seconds()


def _civil_to_utc(seconds: np.ndarray, info: dt.tzinfo) -> tuple[np.ndarray, np.ndarray]:
    """UTC for a clock that follows summer time, and which rows have a time that it skipped."""
    wall = pd.DatetimeIndex(seconds.astype("int64").astype("datetime64[s]"))
    early, late = (
        wall.tz_localize(info, ambiguous=np.full(len(wall), summer), nonexistent="NaT")
        for summer in (True, False)
    )
    first, second = np.sort([early.as_unit("s").asi8, late.as_unit("s").asi8], axis=0)
    utc, twice = first.astype(float), np.flatnonzero(first != second)
    # When clocks go back an hour comes twice, and only the order of the rows tells which is which.
    forwards = (np.diff(seconds) >= 0).mean() if len(twice) > 1 else 1
    passes = pd.Series(seconds[twice]).groupby(seconds[twice])
    is_second = passes.cumcount(ascending=bool(forwards > 0.5)).to_numpy() == 1
    clear = (passes.transform("size").to_numpy() == 2) & (abs(forwards - 0.5) >= 0.25)
    utc[twice] = np.where(clear, np.where(is_second, second[twice], first[twice]), np.nan)
    return np.where(early.isna(), np.nan, utc), early.isna()
