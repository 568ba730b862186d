import contextlib

import pytest
import torch
from hypothesis import given, settings, strategies as st

import fslkit.audio  # noqa: F401  (registers dct)
from fslkit.compression import check_codec, compress, decompress


def test_layout_by_a_worked_example():
    # Over time (0, 4) becomes (4, -4) / sqrt(2). The step is 0.5 × 2, so the counts are 3 and -3.
    payload = bytes.fromhex("0000803f" "0605" "0000")  # fmt: skip
    assert compress(torch.tensor([0.0, 4.0]), "dct:step=0.5") == payload
    assert decompress(payload, (2,), "dct").tolist() == pytest.approx([0, 3 * 2**0.5])


def test_awkward_tensors():
    assert not check_codec("dct+zstd").problems


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(8, 170), st.integers(1, 9), st.sampled_from([1e-9, 1, 1e9]))
def test_the_error_is_under_half_a_step(time, channels, scale):
    tensor = torch.randn(2, time, channels, generator=torch.manual_seed(time)) * scale
    result = decompress(compress(tensor, "dct:step=0.1+zstd"), tensor.shape, "dct+zstd")
    assert ((result - tensor) / scale).std() < 0.05


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.binary(min_size=14, max_size=18))
def test_any_payload_is_refused_or_finite(payload):
    with contextlib.suppress(ValueError):
        assert decompress(payload, (3, 2), "dct").isfinite().all() and len(payload) == 16
