import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conformance.formats.gguf import BLOCK_TYPES
from conformance.formats.groups import Groups
from conformance.formats.packing import pack_bits, pack_int32, unpack_bits, unpack_int32

seeded = settings(derandomize=True, deadline=None, max_examples=100, database=None)
seeds = st.integers(0, 2**32)


@seeded
@given(st.sampled_from([1, 2, 3, 4, 6, 8]), st.integers(0, 3), st.integers(0, 5), seeds)
def test_packed_bits_are_one_little_endian_number(bits, rows, eights, seed):
    codes = np.random.default_rng(seed).integers(0, 1 << bits, (rows, 8 * eights), dtype=np.uint8)
    packed = pack_bits(codes, bits)
    assert (packed.dtype, packed.shape) == (np.uint8, (rows, bits * eights))
    for row, stored in zip(codes.tolist(), packed, strict=True):
        assert int.from_bytes(stored.tobytes(), "little") == sum(code << bits * i for i, code in enumerate(row))
    np.testing.assert_array_equal(unpack_bits(packed, bits), codes)


def test_awq_order():
    assert pack_int32(np.arange(8, dtype=np.uint8)).view(np.uint32).tolist() == [0x75316420]


@seeded
@given(st.permutations(range(8)), seeds)
def test_int32_packing_round_trips_in_any_order(order, seed):
    codes = np.random.default_rng(seed).integers(0, 16, (2, 3, 24), dtype=np.uint8)
    packed = pack_int32(codes, order)
    for nibble, column in enumerate(order):
        np.testing.assert_array_equal(packed >> 4 * nibble & 15, codes[..., column::8])
    np.testing.assert_array_equal(unpack_int32(packed, order), codes)


@seeded
@given(st.integers(1, 9), st.integers(1, 9), st.none() | st.integers(1, 5), st.none() | st.integers(1, 5), seeds)
def test_each_element_gets_the_amax_of_its_own_group(m, k, rows, columns, seed):
    x = np.random.default_rng(seed).normal(size=(m, k))
    groups, height, width = Groups((m, k), rows, columns), rows or m, columns or k
    assert groups.amax(x).shape == groups.scale_shape
    for (i, j), got in np.ndenumerate(groups.spread(groups.amax(x))):
        top, left = i // height * height, j // width * width
        assert got == np.abs(x[top : top + height, left : left + width]).max()


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_block_sizes_are_ggufs(name):
    kind = BLOCK_TYPES[name]
    assert (kind.weights, kind.size) == gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
