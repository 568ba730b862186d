"""Dates and clock times, however they are spelled, as seconds since 1970.

A long file repeats a few thousand dates and a few dozen clock times, so each is parsed once.
"""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fslkit._support.tables.table import distinct
from fslkit.weather.stations.units import squash

DAY = 86_400
ORDERS = ("dmy", "mdy", "ymd")
_MONTH_NAMES = (
    "jan january januar januari janv janvier ene enero",
    "feb february februar februari fevr fevrier febrero",
    "mar march marz mrz mrt maart mars marzo",
    "apr april avr avril abr abril",
    "may mai mei mayo",
    "jun june juni juin junio",
    "jul july juli juil juillet julio",
    "aug august augustus aout ago agosto",
    "sep sept september septembre septiembre",
    "oct october okt oktober octobre octubre",
    "nov november novembre noviembre",
    "dec december dez dezember decembre dic diciembre",
)
_MONTHS = {name: n for n, names in enumerate(_MONTH_NAMES, 1) for name in names.split()}
_WEEKDAY = r"(?:(?i:mon|tue|wed|thu|fri|sat|sun)[a-z]*[., ]+)?"
_PART = r"\d{1,4}|\pL{3,10}"
_BETWEEN = r"(?:st|nd|rd|th)?[-/., 年月]+"
_PARTS = rf"^{_WEEKDAY}(?P<a>{_PART}){_BETWEEN}(?P<b>{_PART}){_BETWEEN}(?P<c>\d{{1,4}})[.日]?$"
_CLOCK = re.compile(
    r"(?i)(\d\d?)(?:[:h.](\d\d)?(?:[:.](\d\d(?:[.,]\d+)?))?)? ?(?:([ap])\.?m\.?)? ?(?:uhr)?"
    r" ?(z|[a-z]{3,4}|(?:utc|gmt)?[+-]\d\d?(?::?\d\d)?)?(?: utc)?"
)
# Only abbreviations with one meaning: CST, IST and BST each have several.
_HOURS_AHEAD = {"z": 0, "utc": 0, "gmt": 0, "wet": 0, "west": 1, "cet": 1, "mez": 1, "cest": 2}
_HOURS_AHEAD |= {"mesz": 2, "eet": 2, "eest": 3, "jst": 9, "aest": 10, "aedt": 11, "est": -5}
_HOURS_AHEAD |= {"edt": -4, "mst": -7, "mdt": -6, "pst": -8, "pdt": -7}


def each(parse: Callable[[str], Any], cells: pa.Array) -> np.ndarray:
    values, places = distinct(cells)
    return np.array([parse(value) for value in values], dtype=float)[places]


def offset_seconds(text: str) -> float:
    """How far "+01:00", "UTC-5" or "CEST" is ahead of UTC; NaN if it is none of those."""
    text = text.strip().lower().replace("−", "-")
    found = re.fullmatch(r"(?:utc|gmt)? ?([+-]) ?(1[0-4]|0?\d)(?::?([0-5]\d))?", text)
    if not found:
        return _HOURS_AHEAD.get(text, np.nan) * 3600
    return (int(found[2]) * 3600 + int(found[3] or 0) * 60) * (-1 if found[1] == "-" else 1)


def clock(text: str) -> tuple[float, float]:
    """Seconds since midnight and the UTC offset, each NaN if unknown."""
    text = re.sub(r"^(\d\d)(\d\d)(?!\d)", r"\1:\2", " ".join(text.split()))
    found = _CLOCK.fullmatch(text or "0")
    if not found:
        return np.nan, np.nan
    hour, minute = int(found[1]), int(found[2] or 0)
    second = float((found[3] or "0").replace(",", "."))
    if found[4]:
        hour = hour % 12 + 12 * (found[4].lower() == "p") if hour <= 12 else 99
    seconds = hour * 3600 + minute * 60 + second
    offset = offset_seconds(found[5] or "")
    wrong = seconds > DAY or minute > 59 or second >= 61 or (found[5] and np.isnan(offset))
    return np.nan if wrong else round(seconds), offset


def day_numbers(year: np.ndarray, month: np.ndarray, day: np.ndarray) -> np.ndarray:
    """Days since 1970, or NaN where there is no such date."""
    known = (year >= 1700) & (year < 2260) & (month >= 1) & (month <= 12) & (day >= 1)
    months = np.where(known, (year - 1970) * 12 + month - 1, 0).astype(int)
    starts = np.array([months, months + 1]).astype("datetime64[M]")
    first, following = starts.astype("datetime64[D]").astype(int)
    return np.where(known & (first + day <= following), first + day - 1, np.nan)


def _part(text: str) -> tuple[float, int]:
    """The number that a part of a date stands for, and its count of digits: 0 for a name."""
    return (int(text), len(text)) if text.isdecimal() else (_MONTHS.get(squash(text), np.nan), 0)


def _days(texts: pa.Array) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The day that each text means in each of `ORDERS`, and whether it is bare numbers that
    could stand in another order."""
    texts = pc.replace_substring_regex(texts, r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3")
    texts = pc.replace_substring_regex(texts, r"^(\d+)(\pL{3})(\d+)$", r"\1-\2-\3")
    parts = pc.extract_regex(texts, _PARTS)
    (a, a_digits), (b, b_digits), (c, c_digits) = (
        each(_part, pc.struct_field(parts, name).fill_null("")).T for name in "abc"
    )
    named = (a_digits == 0) | (b_digits == 0)
    a, b = np.where(a_digits == 0, [b, a], [a, b])  # May 3 is 3 May
    short, iso = c_digits == 2, a_digits == 4
    year = c + short * np.where(c < 69, 2000, 1900)
    year_first = day_numbers(a + (a_digits == 2) * np.where(a < 69, 2000, 1900), b, c)
    day_first = np.where(iso, year_first, day_numbers(year, b, a))
    month_first = np.where(iso | named, day_first, day_numbers(year, a, b))
    return {"dmy": day_first, "mdy": month_first, "ymd": year_first}, ~iso & ~named


def dates(cells: pa.Array, order: str | None, at: Callable[[Any], str], notes: list[str]) -> Any:
    """Each row's midnight. The whole column must leave only one order of day and month."""
    encoded = cells.dictionary_encode()
    texts, places = encoded.dictionary, encoded.indices.to_numpy()
    days, unordered = _days(texts)
    dated = ~np.isnan(list(days.values())).all(axis=0)
    unordered &= dated
    if order and not unordered.any() and np.isnan(days[order][dated]).any():
        order = None  # meant for another file: these dates have a month's name

    def example(wrong: np.ndarray) -> str:
        return f"{at(np.argmax(wrong[places]))} has {texts[np.argmax(wrong)].as_py()!r}"

    fitting = [o for o in ([order] if order else ORDERS) if not np.isnan(days[o][dated]).any()]
    if not dated.any():
        return days["dmy"][places]
    if not fitting:
        misfits = [example(np.isnan(days[o]) & dated) for o in ([order] if order else ORDERS[:2])]
        wanted = f"date_order={order!r}" if order else "one order of day and month"
        raise ValueError(f"The dates do not fit {wanted}. {'. '.join(misfits)}.")
    if len(fitting) > 1 and fitting[-1] == "ymd":
        # 25/03/21 could be in 2025, but then the next day's row would be a year later.
        spans = [np.ptp(days[o][dated]) for o in fitting]
        fitting = fitting[:-1] if spans[-1] > 10 * min(spans) else fitting
        fitting = ["ymd"] if 10 * spans[-1] < min(spans[:-1]) else fitting
    chosen = days[fitting[0]]
    for other in fitting[1:]:
        if (differs := dated & (days[other] != chosen)).any():
            raise ValueError(
                f"{example(differs)}, and no date in the file settles the order of day, month and "
                f"year. Give {' or '.join(f'date_order={o!r}' for o in fitting)} (--date-order)."
            )
    if unordered.any():
        steps = np.diff(chosen[dated])
        if not unordered[dated].all() and (steps > 0).any() and (steps < 0).any():
            raise ValueError(
                f"{example(unordered)}, but {example(dated & ~unordered).lower()}, and the dates "
                "are out of order. A spreadsheet may have swapped day and month in some rows."
            )
        words = {"dmy": "day, month, year", "mdy": "month, day, year", "ymd": "year, month, day"}
        reason = "as asked" if order else "the only order that fits them all"
        notes.append(f"Read the dates as {words[fitting[0]]}, {reason}.")
    return chosen[places] * DAY


def split_clock(cells: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Part "3 May 2021 1:00 PM" into its date and its clock time, which may be empty."""
    sample = cells[:200].to_pylist()
    found = [re.fullmatch(r"([\w./, -]+\d) \d\d?:[\d:]+( [AP]M)?", text) for text in sample]
    # Most files need only one cut, which is ten times faster than the patterns below.
    if found[0] and all(found):
        cut, data = len(found[0][1].encode()), cells.cast(pa.binary())
        if pc.all(pc.equal(pc.binary_slice(data, cut, cut + 1), b" ")).as_py():
            date, time = pc.binary_slice(data, 0, cut), pc.binary_slice(data, cut + 1, 1 << 20)
            return date.view(pa.string()), time.view(pa.string())
        if " " not in found[0][1]:
            halves = pc.split_pattern(cells, " ", max_splits=1)
            if pc.min(pc.list_value_length(halves)).as_py() == 2:
                return pc.list_element(halves, 0), pc.list_element(halves, 1)
    cells = pc.replace_substring_regex(cells, r"\p{Zs}+", " ")
    cells = pc.replace_substring_regex(
        cells, r"^(\d{8})[T _]?(\d\d)(\d\d)(\d\d)?(Z?)$", r"\1 \2:\3\5"
    )
    cells = pc.replace_substring_regex(cells, r"^(\d{8})(\d\d)$", r"\1 \2")
    year_last = r"^(\pL+ \pL+ +\d+) (\d\d:.*) (\d{4})$"  # as `date` prints it
    cells = pc.replace_substring_regex(cells, year_last, r"\1 \3 \2")
    date = r"\d{8}|" + _WEEKDAY + r"(?:[\d\pL]+[-/., ]+){2}\d{1,4}\.?|\d+\pL+\d+(?:月\d+日)?"
    parts = pc.extract_regex(cells, rf"^(?P<date>{date})(?:(?:[T_:, -]+| at )(?P<clock>\d.*))?$")
    return pc.struct_field(parts, 0).fill_null(""), pc.struct_field(parts, 1).fill_null("")
