"""What computing costs: arithmetic, which the virtual clock bills, and memory."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd
from torch.nn.parameter import is_lazy
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.hooks import RemovableHandle

from fslkit.split.model.layers import evaluating, has_absent
from fslkit.split.model.nests import Nest, call, tensors_in, unwrapped
from fslkit.split.model.task import Task


class Cost(NamedTuple):
    """The floating-point operations of one example's forward pass through each half."""

    client: float
    server: float
    passes: int = 3  # in a training step: a backward pass costs about two forward passes


@torch.no_grad()
def measure_cost(
    task: Task, model: nn.ModuleDict, inputs: Nest, labels: Tensor
) -> tuple[Cost, Nest, Any]:
    """Run a batch through both halves: the cost of an example, the activation and the outputs."""
    with evaluating(model):
        with Work().watching(model["client"]) as client:
            activation = call(model["client"], inputs)
        is_squeezed = len(labels) == 1 and isinstance(activation, Tensor)
        if not is_squeezed and labels.shape[:1] not in [
            t.shape[:1] for t in tensors_in(activation)
        ]:
            raise ValueError(
                "The client's half must return a tensor with the batch first, "
                "or a tuple or dict that holds one."
            )
        with Work().watching(model["server"]) as server:
            is_here = not has_absent(model["server"])
            outputs = task.run_server(model["server"], activation, labels) if is_here else None
    cost = Cost(client.flops / len(labels), server.flops / len(labels), task.training_passes)
    return cost, activation, outputs


class Work:
    """The floating-point operations of the passes that some layers really run.

    Forwards, every weight counts as a multiply and an add at each position where it is applied.
    Backwards it counts twice, or once if it is frozen. torch's own counter misses the CPU's LSTM.

    >>> layer, work = nn.Linear(3, 5), Work()
    >>> _ = work.watch(layer)
    >>> layer(torch.ones(10, 3)).sum().backward()
    >>> work.take()
    900.0
    """

    def __init__(self) -> None:
        self.flops, self.is_counting = 0.0, True

    def take(self) -> float:
        """All since the last call."""
        flops, self.flops = self.flops, 0.0
        return flops

    def watch(self, module: nn.Module) -> list[RemovableHandle]:
        """Copies of the module are watched too, since a copy keeps the same functions as hooks."""
        handles = []
        for layer in module.modules():
            own = layer.parameters(recurse=isinstance(layer, nn.MultiheadAttention))
            weights = [weight for weight in own if is_lazy(weight) or weight.ndim > 1]
            hooks = layer._forward_hooks.values()
            is_watched = any(getattr(hook, "work", None) is self for hook in hooks)
            if weights and not is_watched and not isinstance(layer, nn.Embedding):
                handles.append(layer.register_forward_hook(self._counter(layer)))
        return handles

    @contextmanager
    def watching(self, module: nn.Module) -> Iterator["Work"]:
        with ExitStack() as stack:
            for handle in self.watch(module):
                stack.callback(handle.remove)
            yield self

    @contextmanager
    def paused(self) -> Iterator[None]:
        was_counting, self.is_counting = self.is_counting, False
        try:
            yield
        finally:
            self.is_counting = was_counting

    def _counter(self, first: nn.Module) -> Callable[..., None]:
        is_deep = isinstance(first, nn.MultiheadAttention)
        axis = 1 if isinstance(first, _ConvNd) else -1

        def count(layer: nn.Module, inputs: Any, outputs: Any) -> None:
            every = tensors_in(outputs)
            if not (self.is_counting and every and (output := every[0]).ndim):
                return
            own = layer.parameters() if is_deep else layer._parameters.values()
            weights = [weight for weight in own if weight is not None and weight.ndim > 1]
            flops = (
                2.0
                * sum(map(Tensor.numel, weights))
                * unwrapped(output).numel()
                / max(output.shape[axis], 1)
            )
            self.flops += flops
            backwards = flops * (1 + any(weight.requires_grad for weight in weights))
            # A change in place would cut a view's own node out of the graph.
            nodes = {(t if t._base is None else t._base).grad_fn for t in every}
            billed: set[int] = set()

            def bill(gradients: Any) -> None:
                """Once in a backward pass, by whichever output that comes: a GRU's state, say."""
                if (number := torch._C._current_graph_task_id()) not in billed:
                    billed.add(number)
                    self.add(backwards)

            for node in filter(None, nodes):
                node.register_prehook(bill)

        count.work = self  # type: ignore[attr-defined]
        return count

    def add(self, flops: float) -> None:
        self.flops += flops


class PeakMemory(TorchDispatchMode):
    """Counts each tensor that is made within a `with` block, for as long as that tensor lives.

    >>> import torch
    >>> with PeakMemory() as memory:
    ...     total = (torch.ones(1000) + 1).view(10, 100).sum()
    >>> memory.peak, memory.now
    (8000, 4)
    """

    def __init__(self) -> None:
        super().__init__()
        self.now = self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = func(*args, **(kwargs or {}))
        given = _storages((args, kwargs))  # a view, or a change in place, takes nothing new
        for place, storage in _storages(results).items():
            if place not in given:
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return results

    def _add(self, size: int) -> None:
        self.now += size
        self.peak = max(self.peak, self.now)


def _storages(values: Any) -> dict[int, Any]:
    dense = [tensor.untyped_storage() for tensor in tensors_in(values) if not tensor.is_sparse]
    return {storage.data_ptr(): storage for storage in dense}
