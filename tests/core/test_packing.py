import numpy as np
import pytest

from hei_store.core.packing import packed, unpacked


@pytest.mark.parametrize("dtype", [np.uint32, np.uint64])
def test_numbers_of_any_spread_come_back(dtype):
    rng, top = np.random.default_rng(0), np.iinfo(dtype).max
    for bits in range(np.iinfo(dtype).bits + 1):
        for count in (0, 1, 255, 256, 257, 1000):
            excess = rng.integers(2**bits - 1, size=count, dtype=dtype, endpoint=True)
            for numbers in (excess, top - excess):
                data = bytes(packed(numbers))
                assert unpacked(data) == numbers.tobytes()
                assert len(data) <= count * max(bits, 1) / 8 + 104


def test_malformed_data_is_refused():
    data = bytes(packed(np.arange(600, dtype=np.uint32)))
    assert all(unpacked(data[:length]) is None for length in range(len(data)))
    for word, value in [(0, 2**60), (1, 3), (3, 0), (3, 65), (3, 2**63)]:
        words = np.frombuffer(bytearray(data), np.uint64)
        words[word] = value
        assert unpacked(words.tobytes()) is None
