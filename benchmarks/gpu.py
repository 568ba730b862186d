"""Speed on a card, over plain loops on the same card. The data is random, so nothing is downloaded.

python benchmarks/gpu.py [--device cuda] [--small]

`--small` shrinks everything, to show that the script runs on a CPU. Its figures then mean nothing.
"""

import argparse
import copy
import itertools
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import _lenet
import numpy as np
import pandas as pd
import peft
import torch
import transformers
from _common import print_table, train
from tokenizers.pre_tokenizers import ByteLevel
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

from fslkit.images.models import lenet, resnet18
from fslkit.images.pixels import Shape
from fslkit.split import ClientData, Task
from fslkit.split.model.layers import find_device, uses_bfloat16

EPOCHS = 4  # the first starts up, and our last one also scores the model
SAMPLES = ("fashion", "nyc")
READS = ("item", "tolist", "numpy", "cpu", "__float__", "__int__", "__bool__")


class Stopwatch(list):
    def tick(self, history=None):
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        self.append(time.perf_counter())

    def epoch(self):
        return (self[EPOCHS - 2] - self[0]) / (EPOCHS - 2)


def ours(**settings):
    watch = Stopwatch()
    schedule = {"epochs": EPOCHS, "validate_every": EPOCHS, "keep": "last"}
    run = train(**schedule | settings, device=str(DEVICE), progress=watch.tick)
    return watch.epoch(), run.summary["stacked"]


def theirs(loop):
    """At the faster of the two precisions, since autocast slows a small model down."""
    seconds = []
    for is_cast in {False, uses_bfloat16(None, DEVICE, nn.Identity())}:
        with torch.autocast(DEVICE.type, torch.bfloat16, is_cast, cache_enabled=False):
            loop((watch := Stopwatch()).tick)
        seconds.append(watch.epoch())
    return min(seconds)


def unsplit(model, loss_of, steps):
    """Adam, as in fslkit's run."""

    def loop(tick):
        learning = [weight for weight in model.to(DEVICE).parameters() if weight.requires_grad]
        optimizer = torch.optim.Adam(learning, 1e-4, fused=True)
        for _ in range(EPOCHS):
            for _ in range(steps):
                optimizer.zero_grad()
                loss_of(model).backward()
                optimizer.step()
            tick()

    return theirs(loop)


def pictures(count, *shape):
    return torch.rand(count, *shape), torch.randint(10, [count])


def many_lenets(clients):
    model = _lenet.Network(*lenet(Shape(1, 28, 28), 10))
    shares = [pictures(60, 1, 28, 28) for _ in range(clients)]
    data = [ClientData(TensorDataset(*share)) for share in shares]
    task = Task.cut(nn.Sequential(*model), 2, data, cross_entropy)
    seconds, is_stacked = ours(task=task, method="fedavg", preset="textbook", batch_size=10)
    there = [[tensor.to(DEVICE) for tensor in share] for share in shares]
    plan, model = _lenet.Schedule(EPOCHS, None, 10, 0.01, 0.0), copy.deepcopy(model).to(DEVICE)
    return seconds, theirs(lambda tick: _lenet.plain_loop(model, there, plan, tick)), is_stacked


def split_resnet(batch, steps):
    model, (inputs, labels) = (
        nn.Sequential(*resnet18(Shape(3, 32, 32), 10)),
        pictures(4 * batch, 3, 32, 32),
    )
    task = Task.cut(model, 3, [ClientData(TensorDataset(inputs, labels))] * 3, cross_entropy)
    seconds, is_stacked = ours(task=task, batch_size=batch, local_steps=steps, lr=1e-4)
    inputs, labels = inputs.to(DEVICE), labels.to(DEVICE)

    def loss_of(model):
        chosen = torch.randint(len(labels), [batch], device=DEVICE)
        return cross_entropy(model(inputs[chosen]), labels[chosen])

    return seconds, unsplit(model, loss_of, 3 * steps), is_stacked


def split_gpt2(batch, steps, **sizes):
    """GPT-2's shape with random weights, LoRA of rank 8, and texts of 128 tokens."""
    pieces = [*sorted(ByteLevel.alphabet()), "<|endoftext|>"]
    config = transformers.GPT2Config(bos_token_id=256, eos_token_id=256, **sizes)
    model = transformers.GPT2LMHeadModel(config)
    letters = np.random.default_rng(0).integers(97, 123, (12 * batch, 127), np.uint8)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        transformers.GPT2Tokenizer(dict(zip(pieces, itertools.count())), []).save_pretrained(folder)
        texts = pd.DataFrame({"text": [row.tobytes().decode() for row in letters]})
        texts.to_csv(data := Path(folder, "texts.csv"), index=False)
        settings = {
            "task": "text",
            "text_model": folder,
            "data": data,
            "clients": 3,
            "lora_rank": 8,
        }
        seconds, is_stacked = ours(**settings, batch_size=batch, local_steps=steps, lr=1e-4)
    lora = peft.LoraConfig(r=8, target_modules="all-linear", fan_in_fan_out=True)

    def loss_of(model):
        tokens = torch.randint(256, (batch, 128), device=DEVICE)
        return model(input_ids=tokens, labels=tokens, use_cache=False).loss

    return seconds, unsplit(peft.get_peft_model(model, lora).eval(), loss_of, 3 * steps), is_stacked


def reads_in_a_step(data, method):
    """Calls that bring values to Python, on any device: the count that more steps add."""

    def count(steps):
        calls = []
        with ExitStack() as stack:
            for name, read in ((name, getattr(torch.Tensor, name)) for name in READS):

                def counted(*arguments, read=read, **options):
                    calls.append(read)
                    return read(*arguments, **options)

                stack.enter_context(patch.object(torch.Tensor, name, counted))
            train(
                data=data, clients=3, method=method, epochs=1, local_steps=steps, device=str(DEVICE)
            )
        return len(calls)

    count(1)  # whatever is done only once in a process
    return (count(6) - count(2)) / (4 * 3)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--device")
    parser.add_argument("--small", action="store_true")
    given = parser.parse_args()
    DEVICE, small = find_device(given.device), given.small
    tiny = {"n_layer": 2, "n_embd": 16, "n_head": 2, "vocab_size": 257} if small else {}
    results = {
        "100 `lenet` clients": many_lenets(6 if small else 100),
        "Split ResNet-18": split_resnet(*(2, 1) if small else (128, 20)),
        "Split GPT-2": split_gpt2(*(2, 1) if small else (16, 10), **tiny),
    }
    print_table(
        [
            {f"on {DEVICE}": name, "stacked": is_stacked, "seconds for an epoch": f"{own:.3f}"}
            | {"plain": f"{plain:.3f}", "fslkit over it": f"{plain / own:.2f}×"}
            for name, (own, plain, is_stacked) in results.items()
        ]
    )
    print_table(
        [
            {"reads in a step": method, **{data: reads_in_a_step(data, method) for data in SAMPLES}}
            for method in ("splitfed", "fedavg")
        ]
    )
