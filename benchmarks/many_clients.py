"""1,000 clients of 60 pictures, 50 a round, in batches of 10: fslkit, a plain loop and pfl.

python benchmarks/many_clients.py [mlp] [lenet]

Every contender starts from the same tensors and network, and is timed from its set-up to its score
on the test pictures. fslkit also counts its bytes, keeps its clock and writes its run folder.
"""

import copy
import statistics
import sys
import time
from functools import partial

import _lenet
import torch
from _common import print_table, train
from torch import nn
from torch.nn.functional import avg_pool2d, cross_entropy
from torch.utils.data import TensorDataset

from fslkit.split import Task
from fslkit.split.model.task import accuracy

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


if __name__ == "__main__":
    for name in sys.argv[1:] or ("mlp", "lenet"):
        compare(name)
