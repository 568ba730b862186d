"""From a station's hours to the model's windows. Nothing here looks ahead of a window."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.utils.data import Dataset

from fslkit.settings import Settings
from fslkit.weather.stations import READINGS

BRIDGED_HOURS = 3  # a longer silence of the whole station ends a window
CARRIED_HOURS = 24  # one missing reading repeats its last value so long, then takes the mean

# Under `dp_epsilon`, in place of a station's own: round numbers for a temperate place, in the
# order of `Normaliser`. Rain is log1p of mm.
TYPICAL = {
    "temperature": (12, 10, 1),
    "humidity": (70, 20, 5),
    "pressure": (1013, 10, 0.5),
    "wind_speed": (4, 3, 1),
    "rain": (0, 0.25, 0.25),
}


class Normaliser(NamedTuple):
    """Per reading, from a station's training hours."""

    mean: Tensor
    std: Tensor
    change_std: Tensor


def readings(name: str, frame: pd.DataFrame, settings: Settings) -> pd.DataFrame:
    """The readings that the model sees, with gaps filled from the past."""
    features = settings.features or list(READINGS)
    for feature in features:
        if feature not in frame or frame[feature].isna().all():
            has = [other for other in READINGS if other in frame and frame[other].notna().any()]
            raise ValueError(
                f"Station {name!r} has no {feature} readings. Train with features={has}, "
                "or name the column with columns."
            )
    table = frame[features].astype(float)
    if "rain" in table:  # a shower does not go on just because the gauge is silent
        table["rain"] = np.log1p(table["rain"].fillna(0).clip(lower=0))
    return table.ffill(limit=CARRIED_HOURS)


def fit_normaliser(table: pd.DataFrame) -> Normaliser:
    def spread(values: pd.DataFrame) -> pd.Series:
        std = values.std(ddof=0)
        return std.where(std > 1e-6, 1.0)  # a constant reading becomes zeros

    columns = table.mean().fillna(0), spread(table), spread(table.diff())
    return Normaliser(*(torch.tensor(column.to_numpy(np.float32)) for column in columns))


def fixed_normaliser(table: pd.DataFrame) -> Normaliser:
    rows = torch.tensor([TYPICAL[reading] for reading in table], dtype=torch.float32)
    return Normaliser(*(column.contiguous() for column in rows.T))


def model_inputs(table: pd.DataFrame, normaliser: Normaliser) -> Tensor:
    """(hours, 2 x readings): each reading z-scored, then each one's change over the last hour."""
    values, changes = (torch.tensor(t.to_numpy(np.float32)) for t in (table, table.diff()))
    scaled = [(values - normaliser.mean) / normaliser.std, changes / normaliser.change_std]
    return torch.cat(scaled, dim=1).nan_to_num(0.0).contiguous()


def ends_window(frame: pd.DataFrame, settings: Settings) -> np.ndarray:
    """For each hour: was it observed, with `seq_len` hours up to it and no long gap in them?"""
    observed = frame.filter(settings.features or READINGS).notna().any(axis=1)
    bridged = observed.rolling(BRIDGED_HOURS + 1, min_periods=1).max()
    return (observed & (bridged.rolling(settings.seq_len).min() == 1)).to_numpy()


def coming_rain(frame: pd.DataFrame, horizon: int) -> np.ndarray:
    """For each hour, the total of the next `horizon` hours; NaN if one of them is missing."""
    totals = frame["rain"].astype(float).clip(lower=0).rolling(horizon).sum().shift(-horizon)
    return totals.round(2).abs().to_numpy(np.float32)


@dataclass
class Windows(Dataset):
    """Windows are views of one table of hours; only a batch is ever copied."""

    station: str
    frame: pd.DataFrame
    inputs: Tensor
    totals: Tensor
    ends: np.ndarray  # each window's last hour, as a row of `frame`
    seq_len: int
    _is_fixed = True

    def __len__(self) -> int:
        return len(self.ends)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        end = int(self.ends[index])
        return self.inputs[end + 1 - self.seq_len : end + 1], self.totals[end]

    def batch(self, indices: np.ndarray) -> tuple[Tensor, Tensor]:
        ends = torch.from_numpy(self.ends[indices])
        windows = self.inputs.unfold(0, self.seq_len, 1).mT  # a view: (starts, hours, inputs)
        return windows.index_select(0, ends + (1 - self.seq_len)), self.totals[ends]

    def rows(self, indices: np.ndarray) -> dict[str, Any]:
        return {"station": self.station, "time": self.frame["time"].array[self.ends[indices]]}
