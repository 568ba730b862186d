"""FedAvg on Fashion-MNIST, as a plain loop, on pfl and on Flower.

Each gets fslkit's own modules, and pictures that are floats already. Each calls `tick` after a
round, and returns the trained model. Flower's workers import this file.
"""

import copy
from functools import cache, partial
from typing import NamedTuple

import torch
from _common import data_folder
from torch.nn.functional import cross_entropy

from fslkit.settings import resolve_settings
from fslkit.split.plan import build_task


class Schedule(NamedTuple):
    rounds: int = 6
    cohort: int | None = None  # all clients
    batch: int = 64
    rate: float = 0.01
    momentum: float = 0.9


USUAL = Schedule()


def settings():
    schedule = {
        "epochs": USUAL.rounds,
        "batch_size": USUAL.batch,
        "lr": USUAL.rate,
        "momentum": USUAL.momentum,
    }
    data = str(data_folder("fashion-mnist"))
    return {"task": "images", "data": data, "image_model": "lenet", "preset": "textbook"} | schedule


@cache
def task():
    return build_task(resolve_settings(**settings()))  # with the initial weights of our run


def everything(dataset):
    return dataset.batch(torch.arange(len(dataset)).numpy())


@cache
def shares(clients):
    pictures, labels = everything(task().clients[0])
    return list(zip(pictures.chunk(clients), labels.chunk(clients), strict=True))


def Lenet():
    return Network(copy.deepcopy(task().client), copy.deepcopy(task().server))


class Network(torch.nn.Sequential):
    def loss(self, pictures, labels):
        return cross_entropy(self(pictures), labels)

    def metrics(self, pictures, labels):
        return {}  # pfl asks for the method, and nobody evaluates while the clock runs


def accuracy(model):
    pictures, labels = everything(task().test)
    with torch.no_grad():
        return (model(pictures).argmax(1) == labels).float().mean().item()


def sgd(plan, parameters, lr=None):
    return torch.optim.SGD(parameters, lr or plan.rate, plan.momentum, fused=True)


def one_pass(model, weights, share, plan=USUAL):
    model.load_state_dict(weights)
    optimizer, (pictures, labels) = sgd(plan, model.parameters()), share
    for batch in torch.randperm(len(labels), device=labels.device).split(plan.batch):
        optimizer.zero_grad()
        model.loss(pictures[batch], labels[batch]).backward()
        optimizer.step()
    return {name: value.clone() for name, value in model.state_dict().items()}


def mean(states):
    return {name: torch.stack([state[name] for state in states]).mean(0) for name in states[0]}


def plain_loop(model, shares, plan, tick=lambda: None):
    local = copy.deepcopy(model)
    for _ in range(plan.rounds):
        weights, chosen = model.state_dict(), torch.randperm(len(shares))[: plan.cohort].tolist()
        model.load_state_dict(mean([one_pass(local, weights, shares[n], plan) for n in chosen]))
        tick()
    return model


def on_pfl(model, shares, plan, tick=lambda: None):
    """pfl does not shuffle a client's pictures, which is in its favour."""
    from pfl.aggregate.simulate import SimulatedBackend
    from pfl.algorithm.base import NNAlgorithmParams
    from pfl.algorithm.federated_averaging import FederatedAveraging
    from pfl.callback.base import TrainingProcessCallback
    from pfl.data.federated_dataset import FederatedDataset
    from pfl.data.sampling import get_user_sampler
    from pfl.hyperparam import NNTrainHyperParams
    from pfl.metrics import Metrics
    from pfl.model.pytorch import PyTorchModel

    class Tick(TrainingProcessCallback):
        def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
            tick()
            return False, Metrics()

    users = dict(enumerate(shares))
    data = FederatedDataset.from_slices(users, get_user_sampler("minimize_reuse", list(users)))
    FederatedAveraging().run(
        NNAlgorithmParams(
            central_num_iterations=plan.rounds,
            evaluation_frequency=plan.rounds,  # so only in the first round, where it has no metric
            train_cohort_size=plan.cohort or len(shares),
            val_cohort_size=0,
        ),
        SimulatedBackend(data, None),
        PyTorchModel(model, partial(sgd, plan), torch.optim.SGD(model.parameters(), 1.0)),
        NNTrainHyperParams(
            local_num_epochs=1, local_learning_rate=plan.rate, local_batch_size=plan.batch
        ),
        callbacks=[Tick()],
        send_metrics_to_platform=False,
    )
    return model


@cache
def workers_model():
    torch.set_num_threads(1)
    return Lenet()


def train_on_flower(message, context):
    from flwr.app import ArrayRecord, Message, RecordDict

    place = context.node_config
    share = shares(int(place["num-partitions"]))[int(place["partition-id"])]
    weights = one_pass(workers_model(), message.content["weights"].to_torch_state_dict(), share)
    return Message(RecordDict({"weights": ArrayRecord(weights)}), reply_to=message)


def on_flower(model, shares, plan, tick):
    """Its workers read their own shares, and follow the `USUAL` plan."""
    from _flower import exchange, simulate
    from flwr.app import ArrayRecord
    from flwr.clientapp import ClientApp

    client_app = ClientApp()
    client_app.train()(train_on_flower)

    def rounds(grid, nodes):
        for number in range(plan.rounds):
            content = {"weights": ArrayRecord(model.state_dict())}
            replies = exchange(grid, "train", number, dict.fromkeys(nodes, content)).values()
            model.load_state_dict(mean([own["weights"].to_torch_state_dict() for own in replies]))
            tick()

    simulate(rounds, client_app, len(shares))
    return model
