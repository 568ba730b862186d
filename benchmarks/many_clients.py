"""1,000 clients of 60 pictures, 50 a round, in batches of 10: fslkit, a plain loop and pfl.

python benchmarks/many_clients.py [mlp] [lenet] [methods] [dropout]

Every contender starts from the same tensors and network, and is timed from its set-up to its score
on the test pictures. fslkit also counts its bytes, keeps its clock and writes its run folder.
"""

import copy
import statistics
import sys
import time
from functools import partial
from unittest.mock import patch

import _lenet
import torch
from _common import print_table, train
from torch import nn
from torch.nn.functional import avg_pool2d, cross_entropy
from torch.utils.data import TensorDataset

from fslkit.split import Task
from fslkit.split.model import halves
from fslkit.split.model.task import accuracy
from fslkit.split.stacking import choice

PLAN = _lenet.Schedule(rounds=40, cohort=50, batch=10, rate=0.05, momentum=0.0)
CLIENTS, REPEATS = 1000, 3


def problem(name):
    """The network, each client's tensors, and the test's."""
    data = [_lenet.everything(own) for own in (_lenet.task().clients[0], _lenet.task().test)]
    torch.manual_seed(0)
    model = _lenet.Lenet()
    if name == "mlp":
        data = [(avg_pool2d(pictures, 2).flatten(1), labels) for pictures, labels in data]
        model = _lenet.Network(nn.Sequential(nn.Linear(196, 64), nn.ReLU()), nn.Linear(64, 10))
    (inputs, labels), test = data
    return model, list(zip(inputs.chunk(CLIENTS), labels.chunk(CLIENTS), strict=True)), test


def ours(model, shares, test, **settings):
    clients = [TensorDataset(*share) for share in shares]
    task = Task(
        *model,
        clients,
        cross_entropy,
        {"accuracy": accuracy},
        test=TensorDataset(*test),
        evaluation_batch_size=1000,
    )
    schedule = {"epochs": PLAN.rounds, "validate_every": PLAN.rounds, "batch_size": PLAN.batch}
    schedule |= {"clients_per_round": PLAN.cohort, "lr": PLAN.rate, "method": "fedavg"}
    return train(task=task, preset="textbook", **schedule | settings).summary["accuracy"]


def theirs(loop, threads, model, shares, test):
    torch.set_num_threads(threads)
    trained = loop(copy.deepcopy(model), shares, PLAN)
    with torch.no_grad():
        return accuracy(trained(test[0]), test[1])


def timed(contender, *arguments):
    started = time.perf_counter()
    score = contender(*arguments)
    return time.perf_counter() - started, score


def compare(name):
    contenders = {"fslkit": partial(ours, device="cpu")}
    for threads in (1, 2):
        contenders[f"A plain loop, {threads}"] = partial(theirs, _lenet.plain_loop, threads)
        contenders[f"pfl, {threads}"] = partial(theirs, _lenet.on_pfl, threads)
    given = problem(name)
    rounds = [[timed(each, *given) for each in contenders.values()] for _ in range(REPEATS)]
    seconds = [statistics.median(pair[0] for pair in own) for own in zip(*rounds, strict=True)]
    print_table(
        [
            {f"{name}, and threads": who, "seconds": f"{own:.2f}"}
            | {"fslkit over it": f"{own / seconds[0]:.2f}×", "accuracy, %": f"{100 * score:.1f}"}
            for who, own, (_, score) in zip(contenders, seconds, rounds[0], strict=True)
        ]
    )


def with_and_without(switch, contender):
    """Median seconds as fslkit is, and with one of its parts switched off."""
    rounds = []
    for _ in range(REPEATS):
        usual = timed(contender)[0]
        with switch:
            rounds.append((usual, timed(contender)[0]))
    usual, without = map(statistics.median, zip(*rounds, strict=True))
    return {
        "seconds": f"{usual:.2f}",
        "without": f"{without:.2f}",
        "gain": f"{without / usual:.2f}×",
    }


def methods():
    """What stacking gains for each method, in five rounds."""
    given, alone = (
        {name: problem(name) for name in ("mlp", "lenet")},
        patch.object(choice, "METHODS", ()),
    )
    print_table(
        [
            {"stacking": f"{method}, {name}"}
            | with_and_without(
                alone, partial(ours, *given[name], method=method, epochs=5, device="cpu")
            )
            for method in ("fedavg", "scaffold", "merged", "splitfed_v1")
            for name in given
        ]
    )


def dropout():
    """Ten clients a round of 784-512-512-10 with dropout, in batches of 60."""
    _, shares, test = problem("lenet")
    first = [nn.Flatten(), nn.Linear(784, 512), nn.ReLU(), nn.Dropout(), nn.Linear(512, 512)]
    model = nn.Sequential(*first, nn.ReLU(), nn.Dropout()), nn.Linear(512, 10)
    settings = {"clients_per_round": 10, "batch_size": 60, "local_epochs": 10, "epochs": 5}
    run = partial(ours, model, shares, test, device="cpu", **settings)
    in_turns = patch.object(halves, "draws_only_for_dropout", lambda action: False)
    print_table([{"dropout": "side by side"} | with_and_without(in_turns, run)])


if __name__ == "__main__":
    for name in sys.argv[1:] or ("mlp", "lenet", "methods", "dropout"):
        {"methods": methods, "dropout": dropout}.get(name, partial(compare, name))()
