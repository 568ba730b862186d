"""Station files, as providers export them, read as hourly tables in standard units."""

import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fslkit._support.credit import read_credit
from fslkit._support.tables.sources import (
    EXPORTS,
    Limits,
    NoTable,
    Source,
    from_frame,
    is_table,
    open_sources,
    stem,
)
from fslkit.weather.stations.hourly import HOUR, on_grid, stamp
from fslkit.weather.stations.options import Options, checked_options
from fslkit.weather.stations.reader import Station, read_table
from fslkit.weather.stations.table import read_source
from fslkit.weather.stations.units import READINGS, STANDARD_UNITS
from fslkit.weather.stations.values import count

__all__ = ["READINGS", "data_credit", "load_stations", "read_station"]

_SAMPLES = {"nyc": Path(__file__).resolve().parents[1] / "samples" / "nyc"}
LIMITS = Limits(megabytes=1100, rows=50_000_000)


def read_station(
    path: str | os.PathLike[str],
    columns: Mapping[str, str] | None = None,
    units: Mapping[str, str] | None = None,
    *,
    timezone: str | None = None,
    date_order: str | None = None,
) -> pd.DataFrame:
    r"""Read one station's CSV, TSV, Parquet or Excel file, which may be zipped or gzipped.

    The result has a row for every hour: `time` (UTC, the end of the hour) and whichever the file
    has of `temperature` (°C), `humidity` (%), `pressure` (hPa), `wind_speed` (m/s) and `rain`
    (mm). Gaps are NaN. `attrs["report"]` lists what was understood, assumed and dropped.

    Args:
        columns: The file's name for a role, as in `{"rain": "RR1", "time": "Zeitpunkt"}`.
        units: A reading's unit, as in `{"temperature": "F", "rain": "0.1 mm"}`.
        timezone: The zone of times that state none, as in "Europe/Amsterdam" or "UTC+01:00".
        date_order: "dmy", "mdy" or "ymd", for dates such as 03/04/2021.

    >>> _ = Path("roof.csv").write_text("time,rain (in)\n2024-05-01 01:00,0\n2024-05-01 02:00,0.5")
    >>> [round(mm, 1) for mm in read_station("roof.csv", timezone="UTC")["rain"]]
    [0.0, 12.7]
    """
    stations = _gather(
        _read_file(Path(path), checked_options(columns, units, timezone, date_order))
    )
    if len(stations) > 1:
        raise ValueError(
            f"{path} holds {len(stations)} stations ({', '.join(list(stations)[:8])}). "
            "Read it with load_stations, or pass it as data= to make each a client."
        )
    return next(iter(stations.values()))


def load_stations(
    data: Any,
    columns: Mapping[str, str] | None = None,
    units: Mapping[str, str] | None = None,
    *,
    timezone: str | None = None,
    date_order: str | None = None,
) -> dict[str, pd.DataFrame]:
    """Read a sample's name, a folder, a file, or DataFrames by name, as `read_station` would.

    The stations come sorted by name. Files that hold parts of one station are joined.

    >>> {name: len(hours) for name, hours in load_stations("nyc").items()}
    {'jfk': 8730, 'laguardia': 8730, 'newark': 8730}
    """
    return stations_in(data, checked_options(columns, units, timezone, date_order))


def stations_in(data: Any, options: Options) -> dict[str, pd.DataFrame]:
    if isinstance(data, pd.DataFrame):
        data = {"station": data}
    if isinstance(data, Mapping):
        found = [_read_entry(str(name), entry, options) for name, entry in data.items()]
    else:
        found = [_read_file(path, options) for path in _list_files(data)]
    if not found:
        raise ValueError("data holds no stations. Give at least one.")
    return _gather([station for stations in found for station in stations])


def data_credit(data: Any) -> dict[str, str]:
    """The name of `data`, with its licence, credit and source if its folder has a credit.json.

    >>> data_credit("nyc")["licence"]
    'CC0'
    """
    if not isinstance(data, str | os.PathLike):
        return {"name": "tables in memory"}
    return read_credit(_locate(data))


def _locate(data: str | os.PathLike[str]) -> Path:
    return _SAMPLES[data] if isinstance(data, str) and data in _SAMPLES else Path(data).expanduser()


def _list_files(data: Any) -> list[Path]:
    if not isinstance(data, str | os.PathLike) or data == "":
        raise ValueError("data must be a sample's name, a folder, a file or a dict of DataFrames.")
    path = _locate(data)
    if not path.exists():
        raise FileNotFoundError(
            f"{data} is not a file, a folder or a sample. The samples are: {', '.join(_SAMPLES)}."
        )
    if not path.is_dir():
        return [path]
    files = sorted(f for f in path.iterdir() if f.is_file() and is_table(f, EXPORTS))
    if not files:
        raise NoTable(f"{data} holds no CSV, TSV, Parquet, Excel, zip or gzip file.")
    return files


def _stations(source: Source, options: Options) -> list[Station]:
    try:
        return read_table(source.name, read_source(source, options), options)
    except ValueError as error:
        if str(error).startswith((f"{source.path},", f"{source.path} ")):
            raise
        kind = NoTable if isinstance(error, NoTable) else ValueError
        raise kind(f"{source.path}: {error}") from None


def _read_file(path: Path, options: Options) -> list[Station]:
    if path.is_dir():
        raise ValueError(f"{path} is a folder. Read it with load_stations.")
    tables, skipped = [], {}
    for source in open_sources(path, LIMITS):
        try:
            tables.append(_stations(source, options))
        except NoTable as error:
            skipped[source.name] = str(error)
    if not tables:
        raise NoTable(next(iter(skipped.values()), f"{path} holds no table."))
    stations = [station for table in tables for station in table]
    for station in stations:
        station.fallback = stem(path.name) if len(tables) == 1 else station.fallback
        station.notes += [f"Skipped {name!r}, which is no table of readings." for name in skipped]
    return stations


def _read_entry(name: str, entry: Any, options: Options) -> list[Station]:
    if isinstance(entry, str | os.PathLike):
        stations = _read_file(Path(entry), options)
    elif isinstance(entry, pd.DataFrame):
        place = f"Station {name}"
        stations = _stations(Source(name, place, from_frame(entry, place), LIMITS), options)
    else:
        raise ValueError(f"Station {name} must be a DataFrame, not {type(entry).__name__}.")
    if len(stations) == 1:
        return [replace(stations[0], name=name, identity="", named=True, fallback="")]
    return stations


def _gather(stations: list[Station]) -> dict[str, pd.DataFrame]:
    """Name the stations, join the parts of each, and put them on a grid of hours."""
    identities = Counter(station.identity for station in stations if station.identity)
    own = {station.name for station in stations if station.named}
    parts: dict[str, list[Station]] = {}
    for station in stations:
        by_rows = station.name in own or identities[station.identity] > 1
        parts.setdefault(station.name if by_rows else station.fallback, []).append(station)
    joined = {name: _join(name, parts[name]) for name in sorted(parts)}
    if sum(s.hourly.index[-1] - s.hourly.index[0] for s in joined.values()) > LIMITS.rows:
        raise ValueError(f"The stations span over {LIMITS.rows:,} hours in all. Check their dates.")
    return {name: _finish(station) for name, station in joined.items()}


def _join(name: str, parts: list[Station]) -> Station:
    if len(parts) == 1:
        return parts[0]
    hours = pd.concat([part.hourly for part in parts]).groupby(level=0)
    differs = (hours.max() - hours.min() > 1e-3).any(axis=1)
    files = ", ".join(part.fallback for part in parts)
    if differs.any():
        raise ValueError(
            f"Several files hold station {name} ({files}), and they disagree at "
            f"{stamp(differs.idxmax() * HOUR)}. Remove or rename one."
        )
    notes = dict.fromkeys(note for part in parts for note in part.notes)
    overridden = set().union(*(part.overridden for part in parts))
    return Station(name, hours.last(), [f"Joined {files}.", *notes], overridden)


def _finish(station: Station) -> pd.DataFrame:
    hourly, notes = station.hourly, list(station.notes)
    present = [r for r in READINGS if r in hourly and hourly[r].notna().any()]
    if not present:
        raise ValueError(f"Station {station.name or station.fallback} has only missing values.")
    frame = on_grid(hourly[present])
    first, last = (stamp(hour * HOUR) for hour in hourly.index[[0, -1]])
    notes.append(f"The result has {count(len(frame), 'hour')}, from {first} to {last}.")
    if absent := len(frame) - len(hourly):
        longest = count(np.diff(hourly.index).max() - 1, "hour")
        notes.append(
            f"Left {count(absent, 'hour')} with no row empty; the longest gap is {longest}."
        )
    if gaps := [f"{r} in {n:,}" for r in present if (n := frame[r].isna().sum())]:
        notes.append(f"Hours with no value: {', '.join(gaps)}.")
    if lacking := [reading for reading in READINGS if reading not in present]:
        notes.append(
            f"Found no values for {', '.join(lacking)}. If the file has them, name their columns "
            "with columns=; otherwise train with features= set to the readings that it has."
        )
    frame.attrs = {"report": notes, "units": dict(STANDARD_UNITS)}
    if station.overridden:
        frame.attrs["overridden"] = sorted(station.overridden)
    return frame
