"""A user's layers: their modes, their frozen weights, their device, and what is refused."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.modules.batchnorm import _BatchNorm

from fslkit.provenance import weights_hash


def start_training(model: nn.Module) -> None:
    """Like `model.train()`, but a layer that was put in eval mode on purpose stays there.

    A loaded model is often in eval mode as a whole, which says nothing. What shows a purpose is a
    frozen block, or a layer with running statistics in eval mode while the others train.
    """
    meant = {inner for block in model.modules() if is_frozen(block) for inner in block.modules()}
    if not _is_wholly_in_eval(model):
        meant |= {layer for layer in model.modules() if _has_statistics(layer)}
    _train_all_but(model, [layer for layer in meant if not layer.training])


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    resting = [layer for layer in model.modules() if not layer.training]
    model.eval()
    try:
        yield
    finally:
        _train_all_but(model, resting)


@contextmanager
def allowing_one_example(model: nn.Module) -> Iterator[None]:
    """A single value has no variance, so a BatchNorm that gets one uses its running statistics."""

    def choose_mode(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        layer.training = inputs[0].numel() > inputs[0].shape[1]

    training = [layer for layer in batch_norms(model) if layer.training]
    hooks = [layer.register_forward_pre_hook(choose_mode) for layer in training]
    try:
        yield
    finally:
        for layer, hook in zip(training, hooks, strict=True):
            hook.remove()
            layer.training = True


def batch_norms(model: nn.Module) -> list[nn.Module]:
    return [layer for layer in model.modules() if isinstance(layer, _BatchNorm)]


def learns(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def last_with_weights(*modules: nn.Module) -> nn.Module | None:
    """Of the layers in them that have trainable weights of their own."""
    layers = [layer for module in modules for layer in module.modules()]
    own = (m for m in reversed(layers) if any(p.requires_grad for p in m.parameters(recurse=False)))
    return next(own, None)


def is_frozen(module: nn.Module) -> bool:
    return any(True for _ in module.parameters()) and not learns(module)


def _has_statistics(layer: nn.Module) -> bool:
    return getattr(layer, "track_running_stats", False)


def _is_wholly_in_eval(model: nn.Module) -> bool:
    """Nobody singles out a trainable linear layer for eval mode, so that came with the rest."""
    leaves = [layer for layer in model.modules() if not list(layer.children())]
    return not any(layer.training for layer in leaves) or any(
        learns(layer) and not layer.training and not _has_statistics(layer) for layer in leaves
    )


def _train_all_but(model: nn.Module, resting: list[nn.Module]) -> None:
    model.train()
    for layer in resting:
        layer.training = False


T = TypeVar("T")


class Absent(nn.Module):
    """Stands for the server's layers on a device, which never builds them."""

    def forward(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise ValueError("this client does not hold the server's layers")


def has_absent(layers: nn.Module) -> bool:
    return any(isinstance(layer, Absent) for layer in layers.modules())


def frozen_in(*modules: nn.Module) -> list[nn.Parameter]:
    found = (p for module in modules for p in module.parameters())
    return [p for p in found if not p.requires_grad and type(p) is nn.Parameter]


class Shared:
    """Makes deep copies in which these parameters keep their memory."""

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        self.parameters = list(parameters)
        self.by_device: dict[torch.device, list[Tensor]] = {}

    def copy(
        self, objects: T, device: torch.device | str = "cpu", same: Mapping[int, Any] = {}
    ) -> T:
        """`same` has, by the id of an object, what the copy is to have in its place."""
        if (device := torch.device(device)) not in self.by_device:
            self.by_device[device] = [p.data.to(device) for p in self.parameters]
        pairs = zip(self.parameters, self.by_device[device], strict=True)
        # A Parameter of its own, so that moving one copy of the model leaves the others in place.
        memo = {id(p): nn.Parameter(values.data, requires_grad=False) for p, values in pairs}
        return copy.deepcopy(objects, {**memo, **same})


class Swapping(nn.Module):
    """Runs any function while `layers` hold other tensors in the place of their own."""

    def __init__(self, layers: nn.Module) -> None:
        super().__init__()
        self.layers = layers
        # A layer that is used twice has one place, and a weight that two layers share has two.
        first = {weight: name for name, weight in layers.named_parameters()}
        self.places = {f"layers.{name}": name for name, _ in layers.named_buffers()} | {
            place: first[weight]
            for prefix, layer in self.named_modules()
            for place, weight in layer.named_parameters(prefix, False, remove_duplicate=False)
        }

    def run(self, function: Callable[..., T], tensors: dict[str, Tensor], *arguments: Any) -> T:
        state = {place: tensors[name] for place, name in self.places.items() if name in tensors}
        return functional_call(self, state, (function, *arguments), tie_weights=False)

    def forward(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments)


def stored_state(layers: nn.Module, is_pretrained: bool) -> dict[str, Tensor]:
    """The state without a pretrained model's frozen weights, which its task loads anew."""
    left_out = _frozen_state(layers) if is_pretrained else {}
    return {name: value for name, value in layers.state_dict().items() if name not in left_out}


def load_stored(layers: nn.Module, state: Mapping[str, Tensor], is_pretrained: bool) -> None:
    missing, unexpected = layers.load_state_dict(state, strict=not is_pretrained)
    for name in [*unexpected, *sorted(set(missing) - _frozen_state(layers).keys())]:
        raise ValueError(f"The weights do not fit this model at {name}.")


def frozen_hash(layers: nn.Module) -> str:
    return weights_hash(_frozen_state(layers))


def _frozen_state(layers: nn.Module) -> dict[str, Tensor]:
    named = layers.named_parameters(remove_duplicate=False)
    return {name: p for name, p in named if not p.requires_grad}


def find_device(name: str | None) -> torch.device:
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
        torch.zeros(1, device=device)
    except (RuntimeError, AssertionError, ImportError):
        raise ValueError(f"Setting device={name!r}: torch cannot use it here. Try cpu.") from None
    return device


def repeatably(device: torch.device) -> AbstractContextManager[None]:
    """Left to itself, cuDNN adds up in any order, and rounds float32 to ten bits."""
    if device.type != "cuda":
        return nullcontext()
    cudnn = torch.backends.cudnn
    return cudnn.flags(cudnn.enabled, benchmark=False, deterministic=True, allow_tf32=False)


def uses_bfloat16(precision: str | None, device: torch.device, model: nn.Module) -> bool:
    """bfloat16 has float32's range, so gradients need no scaling at the cut."""
    if precision is None:
        return device.type == "cuda" and not _obstacle(device, model)
    if precision == "bfloat16" and (why := _obstacle(device, model)):
        raise ValueError(f"Setting precision='bfloat16': {why}. Use float32.")
    return precision == "bfloat16"


def _obstacle(device: torch.device, model: nn.Module) -> str:
    if device.type == "cpu":
        return ""
    if device.type != "cuda" or not torch.cuda.is_bf16_supported(including_emulation=False):
        return f"it is not offered on this {device.type} device"
    if any(isinstance(layer, nn.RNNBase) for layer in model.modules()):
        return "cuDNN would run the recurrent layers in float16, where small gradients vanish"
    return ""


def placed(loss: Any, device: torch.device | str) -> Any:
    """A loss module may hold tensors, such as class weights. The caller's own is never moved."""
    tensors = [*loss.parameters(), *loss.buffers()] if isinstance(loss, nn.Module) else []
    if all(tensor.device == torch.device(device) for tensor in tensors):
        return loss
    return copy.deepcopy(loss).to(device)


def copy_of(modules: T, shared: list[nn.Parameter]) -> T:
    try:
        return Shared(shared).copy(modules)
    except RuntimeError as error:
        if "graph leaves" not in str(error):
            raise
        raise ValueError(
            "A layer keeps a computed weight, so it cannot be copied. In place of "
            "nn.utils.weight_norm or spectral_norm, use those of nn.utils.parametrizations."
        ) from None


def check_trainable(model: nn.Module) -> None:
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    for name, parameter in trainable.items():
        if parameter.dtype != torch.float32:
            raise ValueError(
                f"Trainable parameters must be float32, and {name} is {parameter.dtype}. "
                "Call model.float() first."
            )
    for name, layer in model.named_modules():
        is_embedding = isinstance(layer, nn.Embedding | nn.EmbeddingBag)
        if is_embedding and layer.sparse and f"{name}.weight" in trainable:
            raise ValueError(f"The embedding {name} has sparse gradients. Give it sparse=False.")


def check_untied(held: nn.Module, served: nn.Module) -> None:
    """Each end would train its own copy of a weight that both hold."""
    on_client = {p: name for name, p in held.named_parameters() if p.requires_grad}
    for name, parameter in served.named_parameters():
        if parameter in on_client:
            raise ValueError(
                f"{on_client[parameter]} and {name} are one weight, tied across the cut. "
                "Untie or freeze it, move the cut, or choose a method that does not split."
            )
