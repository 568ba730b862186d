"""NIID-Bench's two-label row on several draws of which classes share a client.

python benchmarks/niid_draws.py [DRAW ...]      # "published", or a seed
"""

import sys
from pathlib import Path

import numpy as np
from _common import data_folder, print_table, train

from fslkit.settings import read_toml, resolve_settings
from fslkit.split.plan import build_task

SWEEP = read_toml(Path(__file__).parents[1] / "notebooks" / "sweeps" / "niid_bench.toml")
# Client k holds class k and this one. It is what Flower's baseline draws from its seed, 42.
PUBLISHED = (7, 6, 4, 4, 8, 0, 2, 0, 5, 7)


def on_the_published_draw(settings):
    task = build_task(resolve_settings(**settings))
    [pictures], owners = task.clients, np.empty(len(task.clients[0]), int)
    for label in range(10):
        holders = [client for client, other in enumerate(PUBLISHED) if label in (client, other)]
        members = pictures.labels == label
        owners[members] = np.resize(holders, members.sum())
    task.clients = [pictures.only(np.flatnonzero(owners == client)) for client in range(10)]
    general = {
        name: value for name, value in settings.items() if name not in ("data", "image_model")
    }
    return general | {"task": task}


def row(draw):
    settings = SWEEP["settings"] | {"data": str(data_folder("fashion-mnist")), "method": "fedavg"}
    if draw == "published":
        settings = on_the_published_draw(settings)
    else:
        settings |= SWEEP["variants"]["fedavg_two_labels"] | {"seed": int(draw)}
    run = train(**settings, threads=1)
    scores = 100 * run.history["test_score"]
    print(draw, scores.round(1).tolist(), file=sys.stderr, flush=True)
    return {
        "draw": draw,
        "last round, %": f"{100 * run.summary['accuracy']:.1f}",
        "last ten rounds, %": f"{scores[-10:].min():.1f} to {scores[-10:].max():.1f}",
        "best round, %": f"{scores.max():.1f}",
    }


if __name__ == "__main__":
    print_table([row(draw) for draw in sys.argv[1:] or ("published", "0", "1", "2")])
