"""The names that a notebook's parameter cells set, as the kernel last ran them.

A kernel keeps a variable after its line is gone, so the names come from its history of cells.
"""

import ast
from collections.abc import Collection, Mapping
from typing import Any

from fslkit._support.messages import nearest, require, unknown

INJECTED = "# Parameters"  # how papermill begins the cell that it adds


def _assigned(source: str) -> tuple[set[str], bool]:
    """The names that a cell assigns, and whether it does nothing but give them literal values."""
    try:
        lines = ast.parse(source).body
    except SyntaxError:
        return set(), False
    assignments = [line for line in lines if isinstance(line, ast.Assign | ast.AnnAssign)]
    used = [n for line in assignments for n in ast.walk(line) if isinstance(n, ast.Name)]
    stored = {name.id for name in used if isinstance(name.ctx, ast.Store)}
    is_literal = lines == assignments and stored == {name.id for name in used}
    return {name for name in stored if not name.startswith("_")}, is_literal


def parameter_cells(own: Collection[str], *, any_literal: bool = False) -> list[set[str]]:
    """What the parameters cell assigned when it last ran, and each cell of parameters after it.

    `own` are the notebook's parameters. A cell of literals alone counts if one of its names
    resembles those, or with `any_literal` whatever its names are.
    """
    shell = require("IPython", "lab").get_ipython()
    cells: list[set[str]] = []
    for source in reversed(shell.history_manager.input_hist_parsed if shell else []):
        names, is_literal = _assigned(source)
        is_injected, shared = source.startswith(INJECTED), names & set(own)
        is_close = is_literal and (any_literal or any(nearest(n, own, 0.65) for n in names))
        if names and (is_injected or shared or is_close):
            cells.insert(0, names)
        if not is_injected and 2 * len(shared) >= len(own):
            break  # that was the parameters cell, and what came before it is out of date
    return cells


def refuse_misspelt(cells: list[set[str]], known: Collection[str], kind: str) -> None:
    """A slip in a cell that the user added is forgiven once a later cell has the name right."""
    for place, names in enumerate(cells):
        later = set().union(*cells[place + 1 :]) if place else set()
        for name in sorted(names.difference(known)):
            if nearest(name, known) not in later:
                raise ValueError(
                    f"{unknown(kind, name, known, listing=len(known) < 20)} Correct it or remove "
                    "it, and run the parameters cell again. Start a helper's name with _."
                )


def given_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords for `fslkit.train` that the parameter cells set. Give it `globals()`.

    A name that is no setting is an error. Those that `plugins` declare are settings too.

    >>> given_settings({"epochs": 3, "codec": None, "table": []})
    {'epochs': 3}
    """
    from fslkit.settings.resolve import Settings, setting_names

    known = {"config", *Settings.model_fields}
    cells = parameter_cells(known, any_literal=True)
    names = known.union(*cells)
    given = {name: values[name] for name in sorted(names) if values.get(name) is not None}
    if names != known:
        known |= setting_names(given.get("config"), given)
        refuse_misspelt(cells, known, "setting")
    return {name: value for name, value in given.items() if name in known}
