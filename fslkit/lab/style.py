"""The course's one look, and figures that carry alt text."""

import base64
import html
import io
import sys
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from fslkit._support.messages import require

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
COLOURS = {
    "blue": "#0072B2",
    "orange": "#E69F00",
    "green": "#009E73",
    "red": "#D55E00",
    "purple": "#CC79A7",
    "sky": "#56B4E9",
    "black": "#000000",
    "yellow": "#F0E442",
    "grey": "#707070",  # for baselines, and so not in the cycle
}
# One colour for each role, in every diagram and figure of the course.
ROLES = {
    "client": COLOURS["blue"],
    "server": COLOURS["orange"],
    "attacker": COLOURS["red"],
    "baseline": COLOURS["grey"],
}

STYLE: dict[Any, Any] = {
    "axes.prop_cycle": cycler(color=list(COLOURS.values())[:-1]),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlesize": 11,
    "axes.titlelocation": "left",
    "grid.color": "#E6E6E6",
    "figure.figsize": (7.5, 3.4),
    "figure.dpi": 100,
    "figure.facecolor": "white",
    "figure.titlesize": 12,
    "figure.constrained_layout.use": True,
    "font.size": 10,
    "image.cmap": "viridis",
    "legend.frameon": False,
    "lines.linewidth": 1.8,
    "pdf.fonttype": 42,  # journals refuse matplotlib's default Type 3 fonts
}
# For figures with users' own names in them, in which a dollar sign is no formula.
PLAIN: dict[Any, Any] = STYLE | {"text.parse_math": False}


def use_style() -> None:
    """Give every later figure the course's colour-blind-safe style.

    >>> use_style()
    >>> Figure().subplots().plot([1, 2])[0].get_color() == COLOURS["blue"]
    True
    """
    matplotlib.rcParams.update(STYLE)


def png(figure: Figure) -> str:
    """Draw the figure as a base64 PNG, and close it so that pyplot does not show it again."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    if "matplotlib.pyplot" in sys.modules:
        sys.modules["matplotlib.pyplot"].close(figure)
    return base64.b64encode(buffer.getvalue()).decode()


def image_tag(image: str, alt: str) -> str:
    source = f"data:image/png;base64,{image}"
    return f'<img src="{source}" alt="{html.escape(alt)}" style="max-width: 100%">'


def figure_output(figure: Figure, alt: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The data and metadata of a notebook output that shows `figure`."""
    if not alt.strip():
        raise ValueError("Give alt text: one sentence on what the figure shows.")
    image = png(figure)
    # JupyterLab takes alt text from HTML only; nbconvert takes it from the metadata.
    data = {"image/png": image, "text/html": image_tag(image, alt), "text/plain": alt}
    return data, {"image/png": {"alt": alt}}


def notice(text: str, colour: str) -> dict[str, Any]:
    """The data of a notebook output that sets `text` apart with a coloured rule."""
    style = f"border-left: 4px solid {colour}; padding: 4px 10px; white-space: pre-wrap"
    return {"text/html": f'<div style="{style}">{html.escape(text)}</div>', "text/plain": text}


def in_notebook() -> bool:
    return require("IPython", "lab").get_ipython() is not None


def publish(data: dict[str, Any], metadata: dict[str, Any], **options: Any) -> None:
    """Show a notebook output, or print its plain text where no IPython shell is running."""
    if not in_notebook():
        print(data["text/plain"])
    else:
        require("IPython.display", "lab").display(data, metadata=metadata, raw=True, **options)


def show(figure: Figure, alt: str) -> None:
    """Show a figure in a notebook. `alt` says what it shows, for those who cannot see it.

    >>> show(Figure().subplots().plot([3, 2, 1.5])[0].figure, "The loss halves in two epochs.")
    The loss halves in two epochs.
    """
    publish(*figure_output(figure, alt))
