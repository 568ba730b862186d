"""The chronological split into training, validation and test hours.

Neighbours share their weather, so no station may learn from an hour on which another is scored.
"""

import hashlib
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fslkit.settings import Settings
from fslkit.weather import windows
from fslkit.weather.stations.names import ask_for_column

HELD_OUT = 0.15  # of the hours, for validation and again for the test
OWN = "own"  # as `test_from`: each station holds out the end of its own hours

Stations = dict[str, pd.DataFrame]


class Dates(NamedTuple):
    validation: pd.Timestamp
    test: pd.Timestamp

    def as_settings(self) -> dict[str, str]:
        return {"validation_from": f"{self.validation:%FT%R}", "test_from": f"{self.test:%FT%R}"}


class Split(NamedTuple):
    """One station's."""

    dates: Dates
    is_training: np.ndarray  # for each hour
    ends: list[np.ndarray]  # the last hour of each training, validation and test window

    def is_whole(self) -> bool:
        return bool(len(self.ends[0]) and len(self.ends[2]))


Splits = dict[str, Split]


def split_stations(stations: Stations, settings: Settings) -> tuple[Splits, dict[str, Any]]:
    """A split that trains and tests every station, and the settings that would choose it again."""
    hours = {name: _observed_hours(name, frame, settings) for name, frame in stations.items()}
    own, pooled = {name: _dates(times) for name, times in hours.items()}, pd.concat(hours.values())
    if settings.test_from == OWN and not settings.validation_from:
        usual = own
    else:
        given = _date("validation_from", settings), _date("test_from", settings)
        usual = dict.fromkeys(stations, _dates(pooled, *given))
    splits = _splits(stations, usual, settings)
    if all(map(Split.is_whole, splits.values())):
        return splits, {}

    is_open = not (settings.validation_from or settings.test_from)
    if settings.resume:  # a newer run has stored whatever the lines below chose
        return _as_begun(stations, splits, own if is_open else {}, settings), {}
    latest = own[max(hours, key=lambda name: hours[name].iloc[0])]
    choices = [(own, {"test_from": OWN}), (dict.fromkeys(own, latest), latest.as_settings())]
    for dates, decided in choices if is_open else ():
        other = _splits(stations, dates, settings)
        if all(map(Split.is_whole, other.values())):
            return other, decided
    raise _refusal(stations, splits, [_dates(pooled), latest, *own.values()], settings)


def _splits(stations: Stations, dates: dict[str, Dates], settings: Settings) -> Splits:
    last: dict[Dates, pd.Timestamp] = {}
    for name, frame in stations.items():
        end = frame["time"].iloc[-1]
        last[dates[name]] = max(last.get(dates[name], end), end)
    return {name: _split(frame, dates[name], last, settings) for name, frame in stations.items()}


def _split(
    frame: pd.DataFrame, dates: Dates, others: Mapping[Dates, pd.Timestamp], settings: Settings
) -> Split:
    """`others` has the dates of all stations, each with the last hour that they hold out."""
    now, hour = frame["time"], pd.Timedelta(hours=1)
    since, until = now - (settings.seq_len - 1) * hour, now + settings.horizon * hour
    # A window belongs to a period only if all of its target does.
    is_training, train = now < dates.validation, until < dates.validation
    validation = ~is_training & (until < dates.test)
    for other, end in others.items():
        is_training &= ~now.between(other.validation, end)
        train &= (until < other.validation) | (since > end)
        validation &= (until < other.test) | (since > end)
    has_target = np.isfinite(windows.coming_rain(frame, settings.horizon))
    usable = windows.ends_window(frame, settings) & has_target
    periods = train, validation, now >= dates.test
    ends = [np.flatnonzero(usable & period.to_numpy()) for period in periods]
    return Split(dates, is_training.to_numpy(), ends)


def _as_begun(
    stations: Stations, splits: Splits, own: dict[str, Dates], settings: Settings
) -> Splits:
    """An earlier release left some stations untested, and gave a late one dates of its own."""
    warnings.warn(
        "This run goes on with the split that it began with, under which a station is not tested, "
        "or trains on another's test hours. Start a new run for a true score.",
        stacklevel=1,
    )
    for name in own:
        if stations[name]["rain"][splits[name].is_training].isna().all():
            splits[name] = _split(stations[name], own[name], {}, settings)
    return splits


def _refusal(
    stations: Stations, splits: Splits, candidates: list[Dates], settings: Settings
) -> ValueError:
    name = next(name for name, split in splits.items() if not split.is_whole())
    times, (dates, _, ends) = stations[name]["time"], splits[name]
    lack = f"to train on before validation_from={dates.validation:%F}"
    lack = f"to test from test_from={dates.test:%F}" if len(ends[0]) else lack
    advice = "Add data, or leave it out."
    if len(stations) > 1:
        advice = "Leave it out, or choose a validation_from and a test_from that all stations span."
    for shared in dict.fromkeys(candidates):
        if all(_split(frame, shared, {}, settings).is_whole() for frame in stations.values()):
            keywords = (f'{setting}="{date}"' for setting, date in shared.as_settings().items())
            advice = f"Set {', '.join(keywords)}."
            break
    return ValueError(
        f"Station {name!r} has no window {lack}. A window needs "
        f"{settings.seq_len + settings.horizon} hours in a row (seq_len + horizon), and its hours "
        f"run from {times.iloc[0]:%F} to {times.iloc[-1]:%F}. {advice}"
    )


def _observed_hours(name: str, frame: pd.DataFrame, settings: Settings) -> pd.Series:
    if "rain" not in frame:
        raise ValueError(f"Station {name!r} has no rain to learn from. {ask_for_column('rain')}")
    hours, needed = frame["time"][frame["rain"].notna()], settings.seq_len + settings.horizon
    if len(hours) < needed:
        raise ValueError(
            f"Station {name!r} has {len(hours)} hours of rain readings, and one window needs "
            f"{needed} hours (seq_len + horizon). Add data, or leave it out."
        )
    return hours


def _dates(
    times: pd.Series, validation: pd.Timestamp | None = None, test: pd.Timestamp | None = None
) -> Dates:
    """When validation and the test begin. A date that is not set divides the hours left for it."""
    span = f"The data runs from {times.min():%F} to {times.max():%F}."
    if test is None and validation is None:
        test = _quantile(times, 1 - HELD_OUT, "test_from", span)
    elif test is None:
        test = _quantile(times[times >= validation], 0.5, "validation_from", span)
    if validation is None:
        share = 1 - HELD_OUT / (1 - HELD_OUT)
        validation = _quantile(times[times < test], share, "test_from", span)
    if validation > test:
        raise ValueError(f"validation_from={validation:%F} must come before test_from={test:%F}.")
    if test > times.max():
        raise ValueError(f"test_from={test:%F} is too late. {span}")
    return Dates(validation, test)


def _quantile(times: pd.Series, share: float, setting: str, span: str) -> pd.Timestamp:
    if times.empty:
        raise ValueError(f"Setting {setting} leaves no hours on one side. {span}")
    return times.quantile(share).ceil("h")


def _date(name: str, settings: Settings) -> pd.Timestamp | None:
    if (text := getattr(settings, name)) is None:
        return None
    try:
        date = pd.to_datetime(text, format="ISO8601", utc=True)
    except ValueError:
        date = pd.NaT
    if pd.isna(date):
        raise ValueError(f"Setting {name}={text!r}: write the date as in 2023-01-31.")
    return date


def outlines(stations: Stations, splits: Splits) -> dict[str, str]:
    """What joined stations tell the server: a first and a last month, and a digest of the dates."""
    dates = sorted({str(split.dates.as_settings()) for split in splits.values()})
    digest, found = hashlib.sha256(str(dates).encode()).hexdigest()[:8], {}
    for name, frame in stations.items():
        # The last hour of a year ends in the next, so the one before it counts.
        first, last = (time.year * 12 + time.month for time in frame["time"].iloc[[0, -2]])
        found[name] = f"{first} {last} {digest}"
    return found


def check_outlines(joining: set[str], present: set[str]) -> None:
    """Stations that cannot see each other's hours must split alike, or share no month."""
    for first, last, dates in map(str.split, joining):
        for other_first, other_last, other_dates in map(str.split, present):
            overlaps = int(first) <= int(other_last) and int(other_first) <= int(last)
            if overlaps and dates != other_dates:
                raise ValueError(
                    "it has months in common with another station, but splits at other dates, so "
                    "one could train on the other's test hours. Start the server with a "
                    "validation_from and a test_from that all stations span"
                )
