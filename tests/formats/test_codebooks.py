import hashlib

import pytest
import torch

from bnb_core.formats import codebooks
from bnb_core.functional import create_dynamic_map, create_fp8_map, create_linear_map, create_normal_map, get_4bit_type


def digest(book):
    return hashlib.sha256(book.numpy().tobytes()).hexdigest()[:16]


# The digests are those of the books that bitsandbytes 0.50.2 builds.
@pytest.mark.parametrize(
    ("build", "arguments", "expected"),
    [
        pytest.param(create_dynamic_map, (True, 7, 8), "e732639a65f497b4", id="dynamic-signed"),
        pytest.param(create_dynamic_map, (False, 7, 8), "305f002cc11278fb", id="dynamic-unsigned"),
        pytest.param(create_dynamic_map, (True, 3, 8), "e6d67f9db23aebe7", id="dynamic-spare-bits"),
        pytest.param(create_dynamic_map, (True, 3, 4), "84e49bab918288be", id="dynamic-4-bit"),
        pytest.param(create_fp8_map, (True, 5, 2, 8), "0da7c4e2990b302a", id="e5m2"),
        pytest.param(create_fp8_map, (False, 4, 4, 8), "421a507fa7f195e5", id="unsigned-e4m4"),
        pytest.param(create_fp8_map, (True, 2, 1, 4), "d92a5fb4cd0a2592", id="e2m1"),
        pytest.param(create_linear_map, (True, 8, True), "80bf4c55fa736fa1", id="linear"),
        pytest.param(create_linear_map, (True, 8, False), "d88eea2f793473b6", id="linear-without-zero"),
        pytest.param(create_linear_map, (False, 4, True), "d0b9f4e8fb23a19e", id="linear-unsigned-4-bit"),
        pytest.param(get_4bit_type, ("nf4", "cpu"), "8501941daa1b8a90", id="nf4"),
        pytest.param(get_4bit_type, ("fp4", "cpu"), "b830bcf8857895e5", id="fp4-has-no-negative-zero"),
    ],
)
def test_books_have_the_stored_bits(build, arguments, expected):
    assert digest(build(*arguments)) == expected


def test_normal_map_is_nf4():
    assert torch.equal(create_normal_map().unique(), get_4bit_type("nf4", "cpu"))


def test_normal_map_without_the_extra_value_is_symmetric():
    values = create_normal_map(use_extra_value=False).unique()
    assert len(values) == 15
    assert torch.equal(values, -values.flip(0))


def test_books_ignore_the_default_device():
    with torch.device("meta"):
        book = create_dynamic_map()
    assert torch.equal(book, create_dynamic_map())


@pytest.mark.parametrize(
    ("build", "arguments", "error", "message"),
    [
        pytest.param(create_dynamic_map, (False, 3), ValueError, "must be 7", id="unsigned-needs-every-bit"),
        pytest.param(create_linear_map, (True, 9), ValueError, "total_bits", id="wider-than-a-byte"),
        pytest.param(create_fp8_map, (True, 5, 3), ValueError, "add up", id="bits-do-not-add-up"),
        pytest.param(create_normal_map, (1.0,), ValueError, "offset", id="infinite-quantile"),
        pytest.param(get_4bit_type, ("int4",), NotImplementedError, "nf4", id="unknown-type"),
    ],
)
def test_impossible_books_are_refused(build, arguments, error, message):
    with pytest.raises(error, match=message):
        build(*arguments)


@pytest.mark.gpu
def test_first_use_of_a_book_can_be_captured(gpu, monkeypatch):
    monkeypatch.setattr(codebooks, "_shared", {})
    device, graph = torch.device("cuda", gpu.index), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = codebooks.shared_book("signed", device)
    assert torch.equal(codebooks.shared_book("signed", device).cpu(), create_dynamic_map())
    graph.replay()
    assert torch.equal(captured.cpu(), create_dynamic_map())


@pytest.mark.parametrize("bits", range(2, 9))
def test_a_signed_book_takes_as_many_decades_as_its_bits_allow(bits):
    book = create_dynamic_map(True, bits, bits)
    assert (len(book), len(book.unique())) == (256, 2**bits)
    assert torch.equal(book, create_dynamic_map(True, bits - 1, bits))
