"""The course's order, and what a running lesson uses: its parameters and its runs."""

import html
import itertools
import os
import re
import uuid
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from fslkit.lab.notebooks import defaults, read_notebook, shipped
from fslkit.lab.parameter_cells import parameter_cells, refuse_misspelt
from fslkit.lab.style import COLOURS, notice, publish, use_style

PARTS = {
    "Foundations": (
        "00-start-here",
        "01-split-training",
        "02-compression",
        "03-parameters",
        "04-links",
        "05-methods",
    ),
    "Doing research": ("06-sweeps", "07-your-own", "08-clients-differ", "09-personal-models"),
    "Trust": ("10-privacy", "11-differential-privacy", "12-trusting-the-average", "13-vertical"),
    "Large models": ("14-whisper-features", "15-split-whisper", "16-language-models"),
    "Shipping": ("17-provenance", "18-packing"),
    "Projects": ("project", "project-paper"),
}
# Set while a lesson is being refreshed, when the stored notebook's defaults may be out of date.
REFRESHING = "FSLKIT_REFRESHING"
Item = TypeVar("Item")


@dataclass
class _Lesson:
    name: str = ""
    changed: list[str] = field(default_factory=list)


_current = _Lesson()


def begin(name: str, values: Mapping[str, Any]) -> None:
    """Start a lesson: set the style, and say so if `values` change any of its parameters.

    The parameters are those of the shipped lesson of that name, whatever its number. Any other name
    in the parameters cell is an error. A lesson that is not shipped has none, and is not checked.

    >>> begin("00-start-here", {"quick": True})
    You changed quick to True (from False). The text describes the defaults...
    """
    use_style()
    stored = None if os.environ.get(REFRESHING) else shipped(name)
    written = defaults(read_notebook(stored)) if stored else {}
    if written:
        refuse_misspelt(parameter_cells(written), written, "parameter")
    _current.name = name
    _current.changed = [
        f"{key} to {values[key]!r} (from {default!r})"
        for key, default in written.items()
        if values.get(key, default) != default
    ]
    if _current.changed:
        text = (
            f"You changed {', '.join(_current.changed)}. The text describes the defaults, so its "
            "numbers and findings may not hold for your run. The figures and tables are yours."
        )
        publish(notice(text, COLOURS["orange"]), {"fslkit_note": "parameters"})


def as_written() -> bool:
    """Whether the lesson runs with its default parameters, so that its text must hold.

    >>> begin("00-start-here", {"quick": False})
    >>> as_written()
    True
    """
    return not _current.changed


def run_folder(purpose: str, *, latest: bool = False) -> str:
    """A path under `runs/` that nothing has used, named by the lesson and the purpose.

    With `latest`, it is the last such path that was used, if any, for work that should go on.

    >>> begin("00-start-here", {})
    >>> Path(run_folder("Rho = 8")).parts
    ('runs', '00-start-here', 'rho-8')
    """
    stem = re.sub(r"[^\w.]+", "-", purpose.lower())[:80].strip("-.") or "run"
    folder = Path("runs", _current.name)
    if latest:
        numbered = re.compile(rf"{re.escape(stem)}(-\d+)?")
        if used := [path for path in folder.glob(f"{stem}*") if numbered.fullmatch(path.name)]:
            return str(max(used, key=lambda path: path.stat().st_mtime))
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return str(next(folder / name for name in names if not (folder / name).exists()))


def progress(items: Collection[Item], label: str) -> Iterator[Item]:
    """Yield the items under a bar that counts them. It is no widget, so a saved page keeps it.

    >>> sum(progress([3, 4], "Adding"))
    Adding: 0 of 2 done
    Adding: 1 of 2 done
    Adding: 2 of 2 done
    7
    """
    display_id, total = uuid.uuid4().hex, len(items)

    def draw(done: int) -> None:
        text = f"{label}: {done} of {total} done"
        bar = f'<progress value="{done}" max="{total}"></progress>'
        page = f"<label>{bar} {html.escape(text)}</label>"
        publish({"text/html": page, "text/plain": text}, {}, display_id=display_id, update=done > 0)

    draw(0)
    for done, item in enumerate(items, start=1):
        yield item
        draw(done)
