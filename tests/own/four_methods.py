"""A plugin that uses only what docs/own-method.md describes: a task, and four methods."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

import fslkit
from fslkit.split import Message, Method, Task
from fslkit.split.methods import SplitFed


def accuracy(outputs, labels):
    return (outputs.argmax(dim=1) == labels).float().mean()


def blobs(width: int = 16):
    """Three classes of eight numbers. Each of three clients has mostly one class."""
    centres = 0.7 * torch.randn(3, 8)
    clients = {}
    for favourite, name in enumerate(("north", "south", "east")):
        shares = torch.ones(3)
        shares[favourite] = 4
        labels = torch.multinomial(shares, 100, replacement=True)
        clients[name] = TensorDataset(centres[labels] + torch.randn(100, 8), labels)
    model = nn.Sequential(nn.Linear(8, width), nn.ReLU(), nn.Linear(width, 3))
    return Task.cut(model, 2, clients, nn.functional.cross_entropy, {"accuracy": accuracy})


def head_for(task):
    """A linear layer from the cut to the task's outputs."""
    inputs, _ = task.example
    with torch.no_grad():
        activation = task.client(inputs)
        outputs = task.server(activation)
    return nn.Linear(activation.shape[1], outputs.shape[1])


class AuxiliaryLoss(SplitFed):
    """SplitFed, where the client also learns from a small head of its own."""

    def __init__(self, head_weight: float = 0.5):
        self.head_weight = head_weight

    def client_layers(self, task):
        return {"client": task.client, "head": head_for(task)}

    def client_step(self, client, inputs, labels):
        activation = client.half(inputs)
        reply = yield Message(activation=activation, labels=labels)
        head_loss = client.loss(activation, labels, through="head")
        (self.head_weight * head_loss).backward(retain_graph=True)
        client.backward(activation, reply["gradient"])
        client.log(HeadLoss=head_loss.item())
        client.step()


class Variates(SplitFed):
    """SplitFed with SCAFFOLD's control variates (arXiv 1910.06378) on the client's half.

    A client's variate is its mean gradient over its last round, which suits any optimiser.
    """

    def start_client(self, client):
        self.own = torch.zeros_like(client.weights())

    def start_server(self, server):
        self.shared = torch.zeros_like(server.global_weights)

    def broadcast(self, server):
        return Message(control=self.shared)

    def start_round(self, client, message):
        self.correction = message["control"] - self.own
        self.total, self.count = torch.zeros_like(self.own), 0

    def client_step(self, client, inputs, labels):
        activation = client.half(inputs)
        reply = yield Message(activation=activation, labels=labels)
        client.backward(activation, reply["gradient"])
        self.total += torch.cat([p.grad.flatten() for p in client.parameters])
        self.count += 1
        pieces = self.correction.split([p.numel() for p in client.parameters])
        for parameter, piece in zip(client.parameters, pieces, strict=True):
            parameter.grad += piece.view_as(parameter)
        client.step()

    def upload(self, client):
        change = self.total / self.count - self.own
        self.own = self.own + change
        return Message(weights=client.weights(), control=change)

    def average(self, server, uploads):
        self.shared = self.shared + sum(u["control"] for u in uploads) / len(server.clients)
        return server.apply_rule(uploads)


class OneBatch(SplitFed):
    """The server takes one step on all clients' batches together."""

    def joint_step(self, server, messages):
        activations = torch.cat([m["activation"] for m in messages.values()])
        labels = torch.cat([m["labels"] for m in messages.values()])
        server.loss(activations, labels).backward()
        server.step()
        # The loss is a mean over every batch, so give each client the gradient of its own mean.
        return {
            name: Message(gradient=server.gradient_of(m["activation"]) * len(messages))
            for name, m in messages.items()
        }


class CseFsl(Method):
    """CSE-FSL (Mu and Shen, arXiv 2507.15816).

    Clients learn from an auxiliary head alone, and send one batch in every `send_every`. The
    server trains a single model on those, and sends no gradients.
    """

    def __init__(self, send_every: int = 3):
        self.send_every = send_every

    def client_layers(self, task):
        return {"client": task.client, "head": head_for(task)}

    def client_step(self, client, inputs, labels):
        activation = client.half(inputs)
        client.loss(activation, labels, through="head").backward()
        if client.steps % self.send_every == 0:
            client.send(Message(activation=activation, labels=labels))
        client.step()

    def server_step(self, server, message):
        server.loss(message["activation"], message["labels"]).backward()
        server.step()


fslkit.register_task("blobs", blobs)
fslkit.register_method("auxiliary", AuxiliaryLoss)
fslkit.register_method("variates", Variates)
fslkit.register_method("one_batch", OneBatch)
fslkit.register_method("cse_fsl", CseFsl)
