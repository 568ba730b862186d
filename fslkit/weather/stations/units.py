"""The five readings, their units, and the values that weather can take."""

import functools
import re
import unicodedata
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Unit:
    """The standard value is (value + shift) * scale."""

    name: str
    scale: float = 1.0
    shift: float = 0.0

    def convert(self, values: np.ndarray) -> np.ndarray:
        return values if (self.scale, self.shift) == (1, 0) else (values + self.shift) * self.scale


# Each reading's units, the standard one first, with their other spellings.
_UNITS = {
    "temperature": {
        Unit("°C"): "celsius centigrade oc",
        Unit("°F", 5 / 9, -32): "fahrenheit of",
        Unit("K", 1, -273.15): "kelvin",
    },
    "humidity": {Unit("%"): "percent percents pct perc %rh rh%", Unit("fraction", 100): "01"},
    "pressure": {
        Unit("hPa"): "mb mbar millibar millibars hectopascal hectopascals",
        Unit("Pa", 0.01): "pascal pascals",
        Unit("kPa", 10): "kilopascal kilopascals",
        Unit("inHg", 33.8639): "in inch inches incheshg inchesofmercury",
        Unit("mmHg", 1.333224): "torr",
        Unit("bar", 1000): "",
    },
    "wind_speed": {
        Unit("m/s"): "ms1 mps msec meterssecond meterspersecond metrespersecond",
        Unit("km/h", 1 / 3.6): "kmh1 kph kmph kmhr kmu",
        Unit("mph", 0.44704): "mih miles milesperhour",
        Unit("knots", 1852 / 3600): "kn kt kts knot",
        Unit("ft/s", 0.3048): "fps",
    },
    "rain": {
        Unit("mm"): "millimeter millimeters millimetre millimetres kgm2 lm2",
        Unit("inch", 25.4): "in inches",
        Unit("cm", 10): "",
        Unit("m", 1000): "",
        Unit("mm/h"): "mmhr mmh1 mmhour",
        Unit("inch/h", 25.4): "inh inhr",
    },
}
READINGS = tuple(_UNITS)
STANDARD = {reading: next(iter(units)) for reading, units in _UNITS.items()}
STANDARD_UNITS = {reading: unit.name for reading, unit in STANDARD.items()}
# In standard units. Anything outside is a fault, a code for "missing" or another unit.
POSSIBLE = {
    "temperature": (-90, 60),
    "humidity": (0, 110),
    "pressure": (450, 1100),
    "wind_speed": (0, 90),
    "rain": (0, 400),
}


def squash(text: str) -> str:
    """Lower case without accents, spaces or punctuation, so that spellings compare equal."""
    text = unicodedata.normalize("NFKD", text.replace("Â", "")).casefold()
    return re.sub(r"[^\w%]|_", "", text)


@functools.lru_cache(maxsize=4096)
def find_unit(reading: str, text: str) -> Unit | None:
    """The unit that `text` spells, such as "deg F", "in mm" or "0.1 hPa"."""
    text = re.sub(r"(?i)^[\W_]*in[ _]+(?=[^h]|hpa)", "", text.strip())
    tenths = re.match(r"(?i)\W*(?:0[.,]1|1/10|tenths?(?: of)?)(?!\d)(.+)", text)
    spelling = re.sub("^(degrees?|deg|graden|grad)", "", squash(tenths[1] if tenths else text))
    for unit, others in _UNITS[reading].items():
        if spelling in map(squash, [unit.name, *others.split()]):
            return Unit(f"0.1 {unit.name}", unit.scale / 10, unit.shift * 10) if tenths else unit
    return None


def unit_error(reading: str, problem: str) -> ValueError:
    names = [unit.name for unit in _UNITS[reading]]
    quoted = (f'"{name}"' for name in [*names, f"0.1 {names[0]}"])
    return ValueError(
        f'{problem} Give its unit with units={{"{reading}": ...}} (--units {reading}=...), '
        f"one of: {', '.join(quoted)}."
    )


def is_possible(reading: str, values: np.ndarray) -> np.ndarray:
    low, high = POSSIBLE[reading]
    return (values >= low) & (values <= high)


def is_unusual(reading: str, values: np.ndarray) -> bool:
    """Whether a series is possible, but far more likely to be in another unit."""
    values = values[:: len(values) // 50_000 + 1]
    if reading == "temperature":
        return bool(np.quantile(values, 0.9) > 48)
    if reading == "humidity":
        return bool(np.median(values) <= 1)
    if reading == "wind_speed":  # a gale may fill a day, but not ten
        return bool(np.median(values) > (12 if len(values) >= 240 else 25))
    if reading == "rain":
        wet = values[values > 0]
        return bool(len(wet) >= 30 and np.median(wet) < 0.05 and wet.max() < 2)
    return False
