"""Inputs and activations: a tensor, or tuples and dicts of tensors, which we call a nest."""

import inspect
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

Nest = Any


def mapped(function: Callable[..., Any], nest: Nest, *others: Nest) -> Nest:
    """Apply `function` to each tensor, and to what stands in its place in `others`."""
    if isinstance(nest, Tensor):
        return function(nest, *others)
    if isinstance(nest, (tuple, list)):
        return tuple([mapped(function, *parts) for parts in zip(nest, *others, strict=True)])
    if isinstance(nest, Mapping):
        return {k: mapped(function, v, *[other[k] for other in others]) for k, v in nest.items()}
    return nest


def tensors_in(nest: Nest) -> list[Tensor]:
    if isinstance(nest, Tensor):
        return [nest]
    found: list[Tensor] = []
    mapped(found.append, nest)
    return found


def unwrapped(tensor: Tensor) -> Tensor:
    """Inside torch.func's transforms, the real tensor, with all of `vmap`'s examples."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def moved(nest: Nest, device: torch.device) -> Nest:
    return mapped(lambda tensor: on(device, tensor), nest)


def on(device: torch.device, tensor: Tensor) -> Tensor:
    """A copy to CUDA need not wait for the card: memory that is not pinned is read at once."""
    if tensor.device == device:
        return tensor
    is_safe = tensor.is_cpu and device.type == "cuda" and not tensor.is_pinned()
    return tensor.to(device, non_blocking=is_safe)


def as_float32(nest: Nest) -> Nest:
    return mapped(lambda tensor: tensor.float() if tensor.is_floating_point() else tensor, nest)


def in_batches(nest: Nest, count: int, size: int) -> list[Nest]:
    """Cut `count` examples into batches. A tensor that is not one per example goes with each."""

    def batch(start: int) -> Nest:
        return mapped(lambda t: t[start : start + size] if t.shape[:1] == (count,) else t, nest)

    return [batch(start) for start in range(0, count, size)]


def call(module: nn.Module, nest: Nest) -> Any:
    """Pass a tuple as arguments and a dict as keywords, unless the module takes just one thing."""
    if isinstance(nest, Tensor):
        return module(nest)
    if type(module) is nn.Sequential:  # whose own forward takes one argument
        for layer in module:
            nest = call(layer, nest)
        return nest
    only = _only_parameter(type(module).forward)
    if isinstance(nest, Mapping):
        return module(nest) if only and list(nest) != [only] else module(**nest)
    return module(nest) if only and len(nest) != 1 else module(*nest)


@cache
def _only_parameter(forward: Callable[..., Any]) -> str | None:
    _, *parameters = inspect.signature(forward).parameters.values()
    is_one = len(parameters) == 1 and parameters[0].kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD
    return parameters[0].name if is_one else None
