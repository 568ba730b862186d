"""Labels as bytes, for tasks that bring no packing of their own."""

import math

import numpy as np
import torch
from torch import Tensor

_DTYPES = [torch.float32, torch.float64, torch.int64, torch.int32, torch.int16, torch.uint8]
_DTYPES += [torch.int8, torch.bool]
_STORED = ["<u1", "<i2", "<i4", "<i8", "<f4", "<f8"]


def pack_tensor(labels: Tensor) -> bytes:
    """u8 dtype and storage; u8 count of later dimensions; their u32 sizes; the values."""
    if labels.dtype not in _DTYPES:
        labels = labels.float()
    values = labels.numpy(force=True)
    if not np.isfinite(values).all():
        raise ValueError("a label is NaN or infinite")
    with np.errstate(all="ignore"):  # the narrowest type that holds the values exactly
        stored = next(i for i, kind in enumerate(_STORED) if (values.astype(kind) == values).all())
    header = bytes([_DTYPES.index(labels.dtype) << 4 | stored, values.ndim - 1])
    return (
        header
        + np.array(values.shape[1:], "<u4").tobytes()
        + values.astype(_STORED[stored]).tobytes()
    )


def unpack_tensor(data: bytes, count: int, may_be_empty: bool = False, classes: int = 0) -> Tensor:
    """With `classes`, it must hold one number below that for each example."""
    try:
        dtype, stored, rank = _DTYPES[data[0] >> 4], _STORED[data[0] & 15], data[1]
        shape = (count, *np.frombuffer(data, "<u4", rank, offset=2).tolist())
        values = np.frombuffer(data, stored, offset=2 + 4 * rank)
    except (IndexError, ValueError):
        raise ValueError("the labels are malformed") from None
    if not (values.size or may_be_empty) or values.size != math.prod(shape):
        raise ValueError(f"the labels do not hold {count} examples")
    if not np.isfinite(values).all():
        raise ValueError("a label is NaN or infinite")
    if classes and (
        dtype != torch.int64 or rank or not 0 <= values.min() <= values.max() < classes
    ):
        raise ValueError(f"the labels are not numbers of the {classes} classes")
    return torch.from_numpy(values.copy()).to(dtype).reshape(shape)
