"""What the lessons share: one style, figures, widgets, exercises, sweeps and a class's server."""

from fslkit.lab.classroom import serve
from fslkit.lab.diagrams import diagram
from fslkit.lab.exercises import check
from fslkit.lab.lesson import as_written, begin, progress, run_folder
from fslkit.lab.parameter_cells import given_settings
from fslkit.lab.plots import (
    LiveLoss,
    class_counts,
    plot_curves,
    plot_cuts,
    plot_partition,
    plot_run,
)
from fslkit.lab.style import COLOURS, ROLES, show, use_style
from fslkit.lab.sweep import run_sweep
from fslkit.lab.watching import watch
from fslkit.lab.widgets import Files, explore, on_button

__all__ = [
    "COLOURS",
    "Files",
    "LiveLoss",
    "ROLES",
    "as_written",
    "begin",
    "check",
    "class_counts",
    "diagram",
    "explore",
    "given_settings",
    "on_button",
    "plot_curves",
    "plot_cuts",
    "plot_partition",
    "plot_run",
    "progress",
    "run_folder",
    "run_sweep",
    "serve",
    "show",
    "use_style",
    "watch",
]
