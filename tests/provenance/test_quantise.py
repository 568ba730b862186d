import math

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings, strategies as st
from scipy import stats

from fslkit import provenance as p
from fslkit.provenance import grid

METHODS = ["MinMax", {"Percentile": 99.0}, "Entropy", "KLDivergence"]
HEAVY_TAILED = torch.from_numpy(np.random.default_rng(0).standard_t(3, (200, 250))).float()


@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(
    st.integers(1, 300),
    st.sampled_from(grid.BITS),
    st.none() | st.integers(2, 400),
    st.sampled_from([1e-20, 1.0, 1e20]),
)
def test_values_come_back_within_half_a_step(count, bits, block_size, size):
    values = torch.randn(count, generator=torch.Generator().manual_seed(count)) * size
    codes, steps = grid.encode(values, bits, block_size)
    assert codes.nbytes == math.ceil(count * bits / 8)
    restored = grid.decode(codes, steps, bits, block_size, count)
    blocks = (tensor.split(block_size or count) for tensor in (values, restored))
    for block, back in zip(*blocks, strict=True):
        assert (block - back).abs().max() <= 0.501 * (block.max() - block.min()) / (2**bits - 1)
    with pytest.raises(ValueError, match="codes"):
        grid.decode(codes, steps, bits, block_size, 2**31)


def test_the_layout_worked_by_hand(path):
    p.quantise_model({"w": torch.tensor([[1.0, 3, 5, 7, 7]])}, path, bits=2)
    stored = safetensors.torch.load_file(path)
    assert stored["w.codes"].tolist() == [0b11_10_01_00, 0b11]
    assert stored["w.grid"].tolist() == [[2, 1]]


@pytest.mark.parametrize("bits", grid.BITS)
def test_the_file_is_really_that_small(path, bits):
    record = p.quantise_model({"w": HEAVY_TAILED}, path, bits, block_size=None)
    assert record.metadata.size_bytes == 50_000 * bits // 8 + 8
    assert path.stat().st_size < record.metadata.size_bytes + 4000


@pytest.mark.parametrize("method", METHODS)
def test_the_record_matches_what_loads(path, method):
    p.quantise_model({"w": HEAVY_TAILED}, path, 4, method, block_size=None)
    state, record = p.load_model(path)
    x, y = HEAVY_TAILED.double().numpy(), state["w"].double().numpy()
    how, mse = record.tensor_info["w"].quantization, np.mean((x - y) ** 2)
    assert (how.min_val, how.max_val) == pytest.approx(p.clipping_range(HEAVY_TAILED, method, 4))
    codes = y / how.scale + how.zero_point
    assert abs(codes - codes.round()).max() < 1e-4 and (
        codes.round().min(),
        codes.round().max(),
    ) == (0, 15)
    expected = [abs(x - y).mean(), mse, *10 * np.log10([np.max(x**2) / mse, np.mean(x**2) / mse])]
    assert list(dict(record.quantization_info.error_metrics).values()) == pytest.approx(expected)
    outliers = np.mean(abs(x - x.mean()) > 3 * x.std())
    expected = [x.min(), x.max(), x.mean(), x.std(), *np.percentile(x, [50, 1, 99]), 0, outliers]
    assert list(dict(record.tensor_info["w"].statistics).values()) == pytest.approx(expected, 1e-4)
    assert record.metadata.weights_hash == p.weights_hash(state)
    assert record.provenance.lineage[0].parent_model == p.weights_hash({"w": HEAVY_TAILED})


@pytest.mark.parametrize("method", METHODS)
def test_constant_and_zero_tensors_are_exact_and_an_infinite_snr_reads_back(path, method):
    state = {
        "zero": torch.zeros(9, 9),
        "constant": torch.full((9, 9), -0.3),
        "one": torch.ones(1, 1),
    }
    p.quantise_model(state, path, 2, method)
    loaded, record = p.load_model(path)
    assert p.weights_hash(loaded) == p.weights_hash(state)
    assert record.quantization_info.error_metrics.snr == math.inf


@pytest.mark.parametrize("method", METHODS)
def test_a_calibrator_follows_a_shift_and_a_scale(method):
    low, high = p.clipping_range(HEAVY_TAILED, method, 4)
    moved = p.clipping_range(HEAVY_TAILED * 1e-9 + 1e-7, method, 4)
    assert [(edge - 1e-7) * 1e9 for edge in moved] == pytest.approx([low, high], rel=0.05)


def test_entropy_uses_the_codes_most_evenly():
    def entropy(low, high):
        codes = ((HEAVY_TAILED.clamp(low, high) - low) / (high - low) * 15).round()
        return stats.entropy(codes.unique(return_counts=True)[1], base=2)

    best = max(entropy(-reach, reach) for reach in np.geomspace(0.3, 30, 60))
    assert entropy(*p.clipping_range(HEAVY_TAILED, "Entropy", 4)) > best - 0.01


def test_kl_keeps_a_flat_histogram_drops_an_outlier_and_clips_more_with_fewer_bits():
    flat = torch.linspace(-1, 1, 50_000)
    assert p.clipping_range(flat, "KLDivergence", 4) == pytest.approx((-1, 1))
    bell = torch.randn(50_000, generator=torch.Generator().manual_seed(0))
    assert 2.5 < p.clipping_range(torch.cat([bell, torch.tensor([60.0])]), "KLDivergence", 4)[1] < 5
    highs = [p.clipping_range(HEAVY_TAILED, "KLDivergence", bits)[1] for bits in (2, 4, 8)]
    assert highs[0] < highs[1] < highs[2]


def test_overrides_and_what_stays_float(path):
    names = ["client/shared/a.weight", "client/shared/b.weight", "server/shared/c.weight"]
    state = {name: torch.rand(8, 8).bfloat16() for name in [*names, "normaliser/x/mean"]}
    state |= {"bias": torch.rand(8), "gain": torch.rand(8), "index": torch.eye(3).long()}
    overrides = {"*": 2, "server": (8, "Entropy"), "client/*/b": None, "gain": 4}
    record = p.quantise_model(state, path, 4, overrides=overrides)
    how = record.quantization_info
    assert how.layer_overrides == {names[0]: (2, "MinMax"), names[2]: (8, "Entropy")}
    loaded, _ = p.load_model(path)
    changed = {name for name in state if not torch.equal(loaded[name], state[name])}
    assert changed == {names[0], names[2], "gain"} == set(how.tensor_info)
    assert loaded[names[0]].dtype == torch.bfloat16


def test_dequantised_weights_save_as_floats(net, path):
    p.quantise_model(net, path)
    state, record = p.load_model(path)
    again = p.save_model(state, path, record)
    assert not again.metadata.is_quantized and again.tensor_info["0.weight"].quantization is None
    assert again.provenance.lineage == record.provenance.lineage


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 3}, "8, 4 or 2"),
        ({"method": "entropi"}, "Did you mean 'Entropy'"),
        ({"method": {"Percentile": 0.999}}, "from 50 to 100"),
        ({"block_size": 0}, "block_size"),
        ({"overrides": {"2.wieght": 8}}, "Did you mean '2.weight'"),
        ({"overrides": {"2": 5}}, "8, 4 or 2"),
        ({"overrides": {"*": None}}, "Nothing to quantise"),
    ],
)
def test_bad_options(net, path, options, message):
    with pytest.raises(ValueError, match=message):
        p.quantise_model(net, path, **options)
    assert not path.exists()


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_tensor_that_is_not_finite_is_named(net, path, value):
    net[2].weight.data[0, 0] = value
    with pytest.raises(ValueError, match="2.weight"):
        p.quantise_model(net, path)


def test_the_source_is_never_replaced(net, path):
    p.save_model(net, path)
    with pytest.raises(ValueError, match="will not replace"):
        p.quantise_model(path.parent, path)
