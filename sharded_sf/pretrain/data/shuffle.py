"""A random order of any length that takes no memory."""

import numpy as np

_ROUNDS = 6


def shuffled(indices: np.ndarray, length: int, seed: int, epochs: np.ndarray) -> np.ndarray:
    """Return where a permutation of range(length) sends each index. Each seed and epoch has its own permutation.

    A Feistel network permutes the next power of four, and is applied again to what lands out of range.
    """
    half_bits = np.uint64(max(1, ((length - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half_bits) - np.uint64(1)
    keys = _mix(_mix(np.full(len(indices), seed, np.uint64)) + epochs.astype(np.uint64))
    result = indices.astype(np.uint64)
    pending = np.arange(len(result))
    while len(pending):
        left, right, key = result[pending] >> half_bits, result[pending] & mask, keys[pending]
        for _ in range(_ROUNDS):
            key = key + np.uint64(0x9E3779B97F4A7C15)
            left, right = right, left ^ (_mix(right ^ key) & mask)
        result[pending] = (left << half_bits) | right
        pending = pending[result[pending] >= length]
    return result.astype(np.int64)


def _mix(bits: np.ndarray) -> np.ndarray:
    """Return the finaliser of SplitMix64."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))
