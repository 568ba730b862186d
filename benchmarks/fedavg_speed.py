"""Pictures per second under `fedavg`, beside a plain loop, pfl and Flower.

python benchmarks/fedavg_speed.py [CLIENTS ...]
"""

import sys
import time

import _lenet
import torch
from _common import print_table, train

ROUNDS = _lenet.USUAL.rounds


def speed(ends):
    """From the time at which each round ended. The first starts up, and our last one tests."""
    first, last = min(ends), max(number for number in ends if number < ROUNDS)
    return (last - first) * len(_lenet.task().clients[0]) / (ends[last] - ends[first])


def theirs(loop, clients, threads):
    torch.set_num_threads(threads)
    ends = []
    model = loop(
        _lenet.Lenet(),
        _lenet.shares(clients),
        _lenet.USUAL,
        lambda: ends.append(time.perf_counter()),
    )
    return speed(dict(enumerate(ends, 1))), _lenet.accuracy(model)


def ours(clients):
    ends = {}
    run = train(
        **_lenet.settings(),
        method="fedavg",
        clients=clients,
        validate_every=ROUNDS,
        progress=lambda history: ends.setdefault(len(history), time.perf_counter()),
    )
    return speed(ends), run.summary["accuracy"]


def contenders(clients):
    return {
        "fslkit": ours(clients),
        "A plain loop": max(theirs(_lenet.plain_loop, clients, threads) for threads in (1, 2)),
        "pfl": max(theirs(_lenet.on_pfl, clients, threads) for threads in (1, 2)),
        "Flower": theirs(_lenet.on_flower, clients, 1),
    }


if __name__ == "__main__":
    for clients in map(int, sys.argv[1:] or (10, 100)):
        results = contenders(clients)
        print_table(
            [
                {f"{clients} clients": name, "pictures/s": f"{rate:,.0f}"}
                | {"fslkit over it": f"{results['fslkit'][0] / rate:.2f}×"}
                | {"test accuracy, %": f"{100 * score:.1f}"}
                for name, (rate, score) in results.items()
            ]
        )
