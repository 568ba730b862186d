"""Draw the manual's two diagrams into docs/: python scripts/draw_diagrams.py"""

from pathlib import Path

from matplotlib.figure import Figure

from fslkit import lab

DOCS = Path(__file__).resolve().parents[1] / "docs"
# Each line is a message from the client (>) or from the server (<), or else a remark.
CONVERSATION = """\
> Join, with no name
< the settings
> Join, with a name
< a number and a key
> hello
< TRAIN
for each step:
> activations and labels
< gradients
after the last step:
> update
< VALIDATE, with the averaged weights
> score
after more rounds:
< TEST
> score and report
< STOP"""


def architecture():
    loop, server, carrier = (
        "Schedule:\nthe loop",
        "Server: averages\nand evaluates",
        "Coordinator:\nclock and links",
    )
    boxes = {loop: (0, 0), server: (1, 0), carrier: (2.1, 0), "Clients": (3.2, 0)}
    arrows = [(loop, server, "directs"), (server, carrier, "orders"), (carrier, server, "answers")]
    arrows += [(carrier, "Clients", "objects"), ("Clients", carrier, "or gRPC")]
    return lab.diagram(boxes, arrows)


def wire():
    lines = CONVERSATION.splitlines()
    figure = Figure(figsize=(5.5, 0.32 * (len(lines) + 2)), layout="none")
    axes = figure.add_axes((0, 0, 1, 1), xlim=(-0.15, 1.15), ylim=(len(lines) + 0.5, -1))
    axes.set_axis_off()
    for x, role in enumerate(["client", "server"]):
        axes.plot([x, x], [0, len(lines) + 0.3], color=lab.ROLES[role], linewidth=3)
        axes.text(x, -0.25, role, ha="center", weight="bold")
    for y, line in enumerate(lines, start=1):
        if line[0] in "<>":
            end = int(line[0] == ">")
            axes.annotate(
                "", (end, y), (1 - end, y), arrowprops={"arrowstyle": "-|>", "color": "#333"}
            )
            axes.text(0.5, y - 0.12, line[2:], ha="center", va="bottom")
        else:
            axes.text(0.03, y, line, style="italic", color=lab.ROLES["baseline"])
    return figure


if __name__ == "__main__":
    lab.use_style()
    for draw in (architecture, wire):
        draw().savefig(DOCS / f"{draw.__name__}.png", dpi=130)
