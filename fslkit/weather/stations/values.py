"""From a column of cells to numbers in the standard unit."""

import re
import unicodedata
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fslkit._support.tables.table import as_text, both_marks, distinct, plain_numbers
from fslkit.weather.stations.names import named
from fslkit.weather.stations.options import Options
from fslkit.weather.stations.table import Table
from fslkit.weather.stations.units import (
    READINGS,
    STANDARD,
    Unit,
    find_unit,
    is_possible,
    is_unusual,
    squash,
    unit_error,
)

_BLANKS = ["", "NA", "N/A", "n/a", "M", "null", "NULL", "None"]
_MISSING = re.compile(r"(?i)[-–—*/?._ ]*|n/?a|n\.a\.|nan|<na>|null|none|m|missing|no data|#.+")
_ZEROS = {
    "rain": re.compile(r"(?i)ts?|tr\.?|trace|< ?0?[.,]\d+"),
    "wind_speed": re.compile("(?i)calm"),
}
_NUMBER = re.compile(r"([+-]?(?:\d[\d.,' ]*\d|\d[.,]?|[.,]\d+)(?:[eE][+-]?\d+)?) ?(.*)")
_FLAGS = ("s", "V", "*")  # NOAA's marks for a suspect or variable value
_NINES = [99, 99.9, 99.99, 999, 999.9, 999.99, 9999, 9999.9, 99999, 99999.9, 999999]
_SENTINELS = [*_NINES, *(-n for n in _NINES), -6999, -7999, -8888, -7777, 32767, -32767, -32768]
_FAULTY_SHARE = 0.02  # more impossible values than this are a wrong unit, not a faulty sensor
_OTHER_UNITS = {
    "temperature": r"[°º] ?F\b|deg ?F\b|fahrenheit|kelvin|imperial|tenths",
    "wind_speed": r"km/h|\bkph\b|\bmph\b|\bknots\b|imperial|tenths",
    "rain": r"\binch|imperial|tenths",
}


def count(number: int | np.integer, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def choose_unit(
    table: Table, reading: str, facts: Mapping[str, str], options: Options
) -> tuple[Unit, str]:
    """A reading's unit, and where it came from: the caller, the run, or the file."""
    stated = None
    try:
        stated, origin = _stated_unit(table, reading, facts)
        statement = "" if origin == "assumed" else f"{reading} in {stated.name} {origin}"
    except ValueError:
        statement = f"{reading} in an unclear unit"
    unit, origin = _given_unit(table, reading, options.units), "as asked"
    if not unit and options.run and options.follows_run(statement, is_clear=bool(stated)):
        unit, origin = _given_unit(table, reading, options.run.units), "as in the run"
    if not unit:
        return _stated_unit(table, reading, facts)
    if statement and unit != stated:
        table.overridden.add(statement)
        origin += f", though the file says {stated.name}" if stated else ""
    return unit, origin


def _given_unit(table: Table, reading: str, units: Mapping[str, str]) -> Unit | None:
    """A key of `units` is a reading, or a column's name in the file."""
    for key, text in units.items():
        is_column = key not in READINGS and table.roles[reading].index in named(table.names, key)
        if key == reading or is_column:
            if not (unit := find_unit(reading, text)):
                raise unit_error(reading, f"{text!r} is no unit of {reading}.")
            return unit
    return None


def _stated_unit(table: Table, reading: str, facts: Mapping[str, str]) -> tuple[Unit, str]:
    column, name = table.roles[reading], table.roles[reading].name
    written = [text for text in (*column.hints, *table.below[column.index]) if squash(text)]
    sample = (_NUMBER.fullmatch(text) for text in as_text(table[reading][:200]).to_pylist())
    suffixes = [found[2] for found in sample if found and found[2]]
    legend = re.compile(rf"(?i)\W*{re.escape(name)}\s*[:=](.*)")
    entries = [found[1] for line in table.above if (found := legend.match(line))]
    explained = [part for entry in entries for part in re.split(r"[(),;\[\]]", entry)]
    units = [unit for text in written + suffixes if (unit := find_unit(reading, text))]
    units = units or [unit for text in explained if (unit := find_unit(reading, text))][:1]
    if len(set(units)) > 1:
        names = " and ".join(sorted({unit.name for unit in units}))
        raise unit_error(reading, f"{name!r} is marked as both {names}.")
    if units:
        return units[0], "as the file says"
    if written:
        raise unit_error(reading, f"{name!r} is marked {written[0]!r}, which is no known unit.")
    if known := find_unit(reading, facts.get(squash(name)) or facts.get(reading, "?")):
        return known, "as the table says" if table.is_standard else "as this provider writes it"
    if table.provider.facts:
        raise unit_error(reading, f"Nothing tells the unit of {name!r}.")
    # A title such as "All temperatures in °F", or a neighbour in °F, puts the standard in doubt.
    neighbours = table.names if squash(name) != squash(reading) else []
    mention = re.search(_OTHER_UNITS.get(reading, "$^."), " ".join(table.above), re.IGNORECASE)
    if reading in _OTHER_UNITS:
        mention = mention or re.search(r"°F|\binch", " ".join(neighbours))
    mention = mention or re.search(r"(?i)\w*(\b|_)units?\b", " ".join(table.names))
    if mention:
        raise unit_error(reading, f"{name!r} has no unit, and the file mentions {mention[0]!r}.")
    return STANDARD[reading], "assumed"


def read_values(table: Table, reading: str, unit: Unit, assumed: bool) -> np.ndarray:
    """The column in the standard unit, with NaN for whatever is missing or impossible."""
    name = table.roles[reading].name
    raw = _plain_numbers(table[reading])
    raw = _spelled_numbers(table, reading, unit) if raw is None else raw
    if reading == "rain" and table.provider.trace and (traces := raw == table.provider.trace).any():
        table.notes.append(f"Set {count(traces.sum(), 'trace')} of rain to 0.")
        raw = np.where(traces, 0, raw)
    values = unit.convert(raw)
    # 999.9 is a real pressure and 99 a real humidity, so a code must also be out of the ordinary.
    ordinary = is_possible(reading, values)
    if reading in ("temperature", "rain"):
        ordinary &= (values > -70) & (values < 98)
    odd = np.flatnonzero(~ordinary & ~np.isnan(raw))
    is_code = np.isclose(raw[odd, None], _SENTINELS, rtol=1e-7).any(axis=1)
    codes, others = odd[is_code], odd[~is_code]
    faulty = others[~is_possible(reading, values[others])]
    with np.errstate(over="ignore"):
        values = values.astype("float32")
    values[codes] = values[faulty] = np.nan
    present = values[~np.isnan(values)]
    if len(faulty) > max(1, _FAULTY_SHARE * len(present)) or (len(faulty) and not len(present)):
        steps = np.diff(present)  # they all fall if the rows run backwards
        fewer, more = sorted([int((steps > 0).sum()), int((steps < 0).sum())])
        if reading == "rain" and more >= max(8, 8 * fewer):
            raise ValueError(
                f"{name!r} keeps rising until it cannot be an hour's rain, so it looks like a "
                "running total. Export the amount in each interval."
            )
        raise unit_error(
            reading,
            f"{table.at(faulty[0])} has {raw[faulty[0]]:g} in {name!r}, one of "
            f"{count(len(faulty), 'value')} that cannot be {reading} in {unit.name}. "
            "They may be in another unit, or be marks for gaps, which you can empty.",
        )
    if assumed and len(present) and is_unusual(reading, present):
        seen = f"its values ({present.min():g} to {present.max():g}, median {np.median(present):g})"
        raise unit_error(reading, f"{name!r} has no unit; {seen} are implausible in {unit.name}.")
    for rows, kind in ((codes, "missing-value code"), (faulty, "impossible value")):
        if len(rows):
            first = f"{raw[rows[0]]:g} at {table.at(rows[0]).lower()}"
            table.notes.append(f"Dropped {count(len(rows), kind)} from {name!r}, first {first}.")
    return values


def _plain_numbers(cells: pa.Array) -> np.ndarray | None:
    if pa.types.is_boolean(cells.type) or pa.types.is_temporal(cells.type):
        return None
    if pa.types.is_string(cells.type):
        cells = pc.if_else(pc.is_in(cells, pa.array(_BLANKS)), None, cells)
    return plain_numbers(cells)


def _spelled_numbers(table: Table, reading: str, unit: Unit) -> np.ndarray:
    """Numbers with decimal commas, thousands marks, flags or units, and words among them."""
    name = table.roles[reading].name
    texts, places = distinct(as_text(table[reading]))
    values, kinds = np.full((len(texts), 2), np.nan), np.full(len(texts), "number", dtype=object)
    for index, text in enumerate(texts):
        text = unicodedata.normalize("NFKC", text).replace("−", "-").replace("’", "'").lstrip("'")
        found = _NUMBER.fullmatch(text)
        if _MISSING.fullmatch(text):
            kinds[index] = "missing" if text else "blank"
        elif reading in _ZEROS and _ZEROS[reading].fullmatch(text):
            values[index], kinds[index] = 0, "zero"
        elif found and (found[2] in ("", *_FLAGS) or find_unit(reading, found[2]) == unit):
            values[index] = both_marks(found[1])
            kinds[index] = "flag" if found[2] in _FLAGS else "number"
    unread = np.isnan(values) & ~np.isin(kinds, ["missing", "blank"])[:, None]
    # One decimal mark must serve the whole column. "1,013" allows both, but only one is weather.
    possible = is_possible(reading, unit.convert(values)).sum(axis=0)
    mark = min((0, 1), key=lambda m: (unread[:, m].sum(), -possible[m]))
    if unread[:, mark].any():
        row = np.argmax(unread[places, mark])
        other = "" if unread[places[row]].all() else " with the decimal mark of the other rows"
        raise ValueError(
            f"{table.at(row)} has {texts[places[row]][:60]!r} in {name!r}, which is not a number "
            f"in {unit.name}{other}. Correct the cell or empty it."
        )
    sentences = {
        "missing": "Took {} without a number as missing in {!r}.",
        "zero": "Set {} with " + ("a trace" if reading == "rain" else "calm") + " to 0 in {!r}.",
        "flag": "Dropped the flag from {} in {!r}, and kept the number.",
    }
    rows = np.bincount(places, minlength=len(texts))
    for kind, sentence in sentences.items():
        if total := rows[kinds == kind].sum():
            table.notes.append(sentence.format(count(total, "cell"), name))
    if mark:
        table.notes.append("Read commas as decimal marks.")
    return values[places, mark]
