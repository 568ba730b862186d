"""`fslkit download`: hourly station data from KNMI or Open-Meteo."""

from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter


def download(
    provider: Literal["knmi", "open-meteo"],
    /,
    *,
    out: Path | None = None,
    station: Annotated[list[str] | None, Parameter(negative=())] = None,
    place: Annotated[list[str] | None, Parameter(negative=())] = None,
    start: str = "2019-01-01",
    end: str = "2024-12-31",
    url: str | None = None,
) -> None:
    """Download hourly weather into a folder that `--data` can name.

    Example: `fslkit download knmi`, or `fslkit download open-meteo --place berlin=52.52,13.41`

    Parameters
    ----------
    provider
        KNMI has Dutch stations; Open-Meteo has modelled weather for anywhere.
    out
        The folder to write. By default, data/knmi or data/open-meteo.
    station
        A KNMI station's name or number; repeat it for more. By default, twelve stations.
    place
        NAME=LATITUDE,LONGITUDE for Open-Meteo; repeat it for more.
    start
        The first day, in UTC.
    end
        The last day, in UTC.
    url
        The address of a mirror, in place of the provider's own.
    """
    from fslkit.weather.download import download_knmi, download_open_meteo
    from fslkit.weather.stations import data_credit

    if place if provider == "knmi" else station:
        raise ValueError("Use --station with knmi, and --place with open-meteo.")
    out = out or Path("data", provider)
    if provider == "knmi":
        stations = [name.strip() for names in station or [] for name in names.split(",")]
        files = download_knmi(out, stations, start=start, end=end, url=url)
    else:
        files = download_open_meteo(out, _places(place or []), start=start, end=end, url=url)
    credit = data_credit(out)
    print(f"Wrote {', '.join(files)} to {out}.")
    print(f"{credit['credit']} Licence: {credit['licence']}.")
    print(f'Train on it with: fslkit train --data "{out}"')


def _places(texts: list[str]) -> dict[str, tuple[float, float]]:
    places: dict[str, tuple[float, float]] = {}
    for text in texts:
        name, _, position = (part.strip() for part in text.partition("="))
        try:
            latitude, longitude = map(float, position.split(","))
        except ValueError:
            raise ValueError(
                f"--place {text!r} must be NAME=LAT,LON, as in berlin=52.52,13.41."
            ) from None
        if name in places:
            raise ValueError(f"Two places are called {name!r}. Rename one.")
        places[name] = latitude, longitude
    return places
