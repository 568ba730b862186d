"""Codecs with state, names, and codecs that a user writes."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st

from fslkit.compression import (
    Codec,
    OutOfStep,
    check_codec,
    compress,
    decompress,
    make_codec,
    register_codec,
)

SYNCHRONISED = ["delta+int4", "lowrank:every=100", "feedback+delta+int4+zstd"]


def gaussian(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def stream(name, tensors, **options):
    sender, receiver = make_codec(name, **options), make_codec(name, **options)
    return [receiver.decode(sender.encode(tensor), tensor.shape) for tensor in tensors]


@pytest.mark.parametrize("rest", ["topk:ratio=0.1", "topk:ratio=0.2+sign", "lowrank:every=2"])
def test_feedback_delivers_the_sum_in_the_end(rest):
    updates = [gaussian(100)] * 200
    plain = stream(f"feedback+{rest}", updates, feedback=False)
    assert all(map(torch.equal, plain, stream(rest, updates)))
    missing = (sum(stream(f"feedback+{rest}", updates)) - sum(updates)).norm()
    assert missing < 0.1 * (sum(plain) - sum(updates)).norm()


def test_feedback_puts_one_batch_into_the_next():
    batches = [gaussian(16, 16, seed=seed) for seed in range(20)]
    plain, fed = (check_codec(name, batches, repeats=1) for name in ("topk", "feedback+topk"))
    assert fed.error > 1.5 * plain.error


def test_delta_closes_in_on_a_slow_tensor_and_restarts_at_a_new_shape():
    tensors = [gaussian(50)] * 5 + [gaussian(7)]
    results = stream("delta+int3", tensors)
    assert (results[4] - tensors[4]).norm() < 0.01 * (results[0] - tensors[0]).norm()
    assert torch.equal(results[5], stream("int3", tensors[5:])[0])


@pytest.mark.parametrize("name", SYNCHRONISED)
@pytest.mark.parametrize("order", [[0, 2], [0, 1, 1], [1], [0, 1, 0, 2]])
def test_a_lost_or_repeated_message_is_noticed_and_reset_recovers(name, order):
    sender, receiver = make_codec(name), make_codec(name)
    messages = [sender.encode(gaussian(8, 8, seed=seed)) for seed in range(3)]
    for number in order[:-1]:
        receiver.decode(messages[number], (8, 8))
    with pytest.raises(OutOfStep, match="reset"):
        receiver.decode(messages[order[-1]], (8, 8))
    sender.reset()
    fresh = make_codec(name)
    for seed in range(2):
        data = sender.encode(gaussian(8, 8, seed=seed))
        assert torch.equal(receiver.decode(data, (8, 8)), fresh.decode(data, (8, 8)))


@pytest.mark.parametrize("name", SYNCHRONISED)
def test_losing_the_message_after_a_reset_is_noticed(name):
    sender, receiver = make_codec(name), make_codec(name)
    receiver.decode(sender.encode(gaussian(8, 8)), (8, 8))
    sender.reset()
    sender.encode(gaussian(8, 8, seed=1))
    with pytest.raises(OutOfStep):
        receiver.decode(sender.encode(gaussian(8, 8, seed=2)), (8, 8))


@pytest.mark.parametrize("name", SYNCHRONISED)
def test_a_refusal_leaves_both_ends_as_they_were(name):
    tensors = [gaussian(8, 8, seed=seed) for seed in range(2)]
    sender, receiver = make_codec(name), make_codec(name)
    receiver.decode(sender.encode(tensors[0]), (8, 8))
    with pytest.raises(ValueError, match="cannot hold"):
        sender.encode(tensors[0].sign() * 3e38)
    data = sender.encode(tensors[1])
    with pytest.raises(ValueError):
        receiver.decode(data + b"\0", (8, 8))
    assert torch.equal(receiver.decode(data, (8, 8)), stream(name, tensors)[1])


@pytest.mark.parametrize("name", ["topk", "topk_int8", "randtopk+int8", "feedback+topk+sign+zstd"])
def test_the_shared_mask_returns_the_gradient_of_what_was_sent(name):
    client, server = make_codec(name), make_codec(name)
    back, home = make_codec("mask", partner=server), make_codec("mask", partner=client)
    sent = server.decode(client.encode(gaussian(8, 16)), (8, 16)) != 0
    gradient = gaussian(8, 16, seed=1)
    data = back.encode(gradient)
    assert len(data) == 1 + 4 * 16
    assert torch.equal(home.decode(data, (8, 16)), gradient * sent)
    client.encode(gaussian(8, 16, seed=2))
    with pytest.raises(OutOfStep):
        home.decode(data, (8, 16))


def test_the_mask_says_what_it_needs():
    with pytest.raises(ValueError, match="'int8' has none"):
        make_codec("mask", partner=make_codec("int8"))
    with pytest.raises(ValueError, match="gradient_codec of a top-k"):
        compress(torch.ones(3), "mask")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("flaot16", "Did you mean 'float16'.*topk_int8"),
        ("int4+zsdt", "Did you mean 'zstd'"),
        ("", "Choose from"),
        ("int4+", "Choose from"),
        ("topk:ration=0.1", "Did you mean 'ratio'"),
        ("topk:0.1", "name=value"),
        ("topk:ratio=0.1,ratio=0.2", "once"),
        ("topk:ratio=0", "between"),
        ("topk:ratio=nan", "between"),
        ("topk:ratio=half", "a number"),
        ("eden:bits=2.5", "whole number"),
        ("int4:per=row", "tensor or channel"),
        ("sign:bits=1", "no options"),
        ("int4+topk", "left to right"),
        ("zstd+int4", "last"),
        ("float16+entropy", "Use zstd"),
        ("entropy", "Use zstd"),
        ("feedback+" * 9 + "sign", "8 stages"),
        ("x" * 400, "300 characters"),
        (None, "encode"),
    ],
)
def test_a_bad_name_says_what_is_wrong(name, message):
    with pytest.raises(ValueError, match=message):
        make_codec(name)


WORDS = "int2 int8 sign topk topk_int8 randtopk pq lowrank eden feedback delta align zstd entropy"


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from(WORDS.split()), min_size=1, max_size=4))
def test_any_chain_is_refused_or_carries_a_stream(stages):
    try:
        make_codec("+".join(stages))
    except ValueError:
        return
    tensors = [gaussian(5, 6), gaussian(5, 6, seed=1), torch.zeros(5, 6), gaussian(3), gaussian(3)]
    assert [t.shape for t in stream("+".join(stages), tensors)] == [t.shape for t in tensors]


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(["", "topk:", "eden:bits="]), st.text("ratio=0.1e+:,- "))
def test_any_text_is_a_codec_or_a_value_error(start, rest):
    try:
        assert isinstance(make_codec(start + rest), Codec)
    except ValueError as error:
        assert "codec" in str(error).lower()


class Steps:
    """A codec as written in a cell: no base class, and with state of its own."""

    def __init__(self, step=0.5):
        self.step, self.count = step, 0

    def encode(self, tensor):
        self.count += 1
        return (tensor / self.step + self.count).round().to(torch.int8).numpy().tobytes()

    def decode(self, data, shape):
        self.count += 1
        levels = torch.tensor(np.frombuffer(data, np.int8)).reshape(shape)
        return (levels - self.count) * self.step

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def test_any_object_is_a_codec_and_is_copied():
    mine, tensors = Steps(), [gaussian(4, 4)] * 3
    assert all((result - tensors[0]).abs().max() <= 0.25 for result in stream(mine, tensors))
    assert mine.count == 0 and make_codec(mine).name == "Steps"
    assert check_codec(mine).round_trip
    sender, copy = make_codec(mine), make_codec(mine)
    sender.encode(tensors[0])
    copy.load_state_dict(sender.state_dict())
    assert copy.encode(tensors[0]) == sender.encode(tensors[0])
    with pytest.raises(ValueError, match=r"Steps\(\)"):
        make_codec(Steps)


def test_a_registered_codec_takes_options_and_chains():
    register_codec("steps", Steps)
    tensors = [gaussian(20)] * 30
    results = stream("feedback + steps:step=1e+0 + zstd", tensors)
    assert (sum(results) - sum(tensors)).abs().max() <= 0.501
    register_codec("steps", Steps(2))
    assert decompress(b"\x02", (1,), "steps").item() == 2
    with pytest.raises(ValueError, match="built-in"):
        register_codec("int8", Steps)


def test_check_codec_finds_a_decoder_that_divides_by_zero():
    class Careless(Codec):
        def encode(self, tensor):
            return (tensor / tensor.abs().max()).detach().numpy().tobytes()

        def decode(self, data, shape):
            return torch.tensor(np.frombuffer(data, np.float32)).reshape(shape)

    report = check_codec(Careless())
    assert not report.round_trip and "all zeros: decoded as NaN or infinity" in report.problems
    assert report.bits_per_value == 32
