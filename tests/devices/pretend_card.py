"""A device that computes on the CPU, and is as strict as a card about where tensors are.

Its tensors cannot be mixed with the host's, nor seen by NumPy, and every read of one is counted.
It shows whether code keeps its tensors in the right place. It says nothing of CUDA's own kernels.
"""

from functools import cache, partial

import torch
from torch.utils._pytree import tree_flatten, tree_map
from torch.utils.backend_registration import (
    _DummyBackendModule,
    _setup_privateuseone_for_python_backend,
)

aten = torch.ops.aten
NAME = "pretend"
ON_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
TAKES_HOST_INDICES = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
reads = []  # the operations that had to wait for the card


class Backend(_DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16]

    def _is_compiled(self):
        return True


def is_on_card(value):
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def seen_from(device, tensor, seen):
    """Let `seen` look at the memory of `tensor`, as though that were on another device."""
    storage = tensor.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), device, storage.nbytes()
    )
    alias.owner = storage
    layout = alias, tensor.storage_offset(), tensor.shape, tensor.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(ON_CPU, seen, *layout)


def on_host(tensor):
    seen = torch.empty(0, dtype=tensor.dtype)
    if not tensor.numel():
        return seen.resize_(tensor.shape)
    return seen_from(torch.device("cpu"), tensor, seen)


def on_card(tensor, seen=None):
    if seen is None:
        seen = torch._C._acc.create_empty_tensor((0,), tensor.dtype)
    return seen_from(torch.device(NAME, 0), tensor, seen)


def check_devices(operation, arguments):
    tensors = [value for value in arguments if isinstance(value, torch.Tensor)]
    if operation.overloadpacket in TAKES_HOST_INDICES:
        tensors = [tensors[0], *(t for t in tensors[1:] if t.is_floating_point())]
        if not is_on_card(tensors[0]):
            raise RuntimeError(f"{operation}: a tensor on the host has indices on the card")
    if any(t.ndim and not is_on_card(t) for t in tensors):
        raise RuntimeError(f"{operation}: expected all tensors to be on the same device")
    if any(isinstance(value, torch.Generator) for value in arguments):
        raise RuntimeError(f"{operation}: the generator is the host's")


def compute(operation, *arguments, **options):
    if operation.is_view or operation.overloadpacket is aten.set_:
        return operation.redispatch(ON_CPU, *arguments, **options)
    given, hosts = tree_flatten((arguments, options))[0], {}
    if operation is not aten.copy_.default:
        check_devices(operation, given)
    elif not is_on_card(arguments[0]):
        reads.append("copy")
    if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags):
        is_plain_index = operation is aten.index.Tensor and not any(
            index is not None and index.dtype == torch.bool for index in arguments[1]
        )
        reads.extend([] if is_plain_index else [str(operation)])

    def there(value):
        if is_on_card(value):
            host = on_host(value)
            hosts[id(host)] = host, value
            return host
        return torch.device("cpu") if isinstance(value, torch.device) else value

    def back(value):
        if not isinstance(value, torch.Tensor) or any(value is own for own in given):
            return value
        return hosts[id(value)][1] if id(value) in hosts else on_card(value)

    result = operation(*tree_map(there, arguments), **tree_map(there, options))
    for host, tensor in hosts.values():
        if host.shape != tensor.shape:  # an `out` that was resized
            on_card(host, tensor)
    return tree_map(back, result)


def cloned(storage, clone=torch.UntypedStorage.clone):
    """torch has no allocator for this device, and `copy.deepcopy` would ask for one."""
    if storage.device.type != NAME:
        return clone(storage)
    return on_card(torch.empty(0, dtype=torch.uint8).set_(clone(storage.owner))).untyped_storage()


def moved_with_its_ties(module, *arguments, to=torch.nn.Module.to, **options):
    """CUDA keeps each Parameter. For this device torch makes a new one, in each of its places."""
    places = [(m, *pair) for m in module.modules() for pair in m.named_parameters(recurse=False)]
    to(module, *arguments, **options)
    new = {}
    for layer, name, old in places:
        setattr(layer, name, new.setdefault(old, getattr(layer, name)))
    return module


def lstm_cell(from_input, from_hidden, cell, *biases):
    """What torch asks of any device but the CPU."""
    gates = from_input + from_hidden + sum(bias for bias in biases if bias is not None)
    let_in, forget, new, let_out = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + let_in.sigmoid() * new.tanh()
    return let_out.sigmoid() * cell.tanh(), cell, gates


@cache  # which also keeps the libraries alive
def install():
    torch.UntypedStorage.clone = cloned
    torch.nn.Module.to = moved_with_its_ties
    _setup_privateuseone_for_python_backend(NAME, Backend())
    everything, each = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    everything.fallback(compute, "PrivateUse1")
    for operation in (
        aten.copy_.default,
        aten.convolution.default,
        aten.convolution_backward.default,
    ):
        each.impl(operation, partial(compute, operation), "PrivateUse1")
    each.impl(aten._thnn_fused_lstm_cell.default, lstm_cell, "AutogradPrivateUse1")
    return everything, each
