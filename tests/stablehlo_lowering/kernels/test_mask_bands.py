"""Masks that compare positions are read as the bands that NumPy shows them to be."""

import numpy as np
import pytest

from stablehlo_lowering.ir import ops
from stablehlo_lowering.ir.graph import trace
from stablehlo_lowering.kernels.attention.axes import Labelled
from stablehlo_lowering.kernels.attention.masks import MaskReader

SHAPE = (9, 12)
HIGHEST = 2**31 - 1


def mask_of(function, negated=False):
    graph = trace(lambda: [function(ops.iota(SHAPE, 0), ops.iota(SHAPE, 1))], [])
    shown = Labelled.of(graph.results[0])
    return MaskReader(*shown.labels).read(shown, negated)


@pytest.mark.parametrize("negated", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        lambda q, k: q >= k,
        lambda q, k: k - q < 3,
        lambda q, k: 2 * q + 3 > 2 * k,
        lambda q, k: (q - k) * 3 <= 7,
        lambda q, k: (q - k) * 3 < -7,
        lambda q, k: 11 - k >= 8 - q,
    ],
)
def test_a_band_shows_the_same_keys(function, negated):
    mask, (q, k) = mask_of(function, negated), np.indices(SHAPE, np.int32)
    assert not mask.conditions
    in_band = (mask.lowest <= k - q) & (k - q <= mask.highest)
    np.testing.assert_array_equal(in_band, function(q, k) != negated)


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k: 2 * q >= k,
        lambda q, k: q + k < 9,
        lambda q, k: q * k < 9,
        lambda q, k: q + (HIGHEST - 4) >= k + (HIGHEST - 4),  # Both sides wrap around.
        lambda q, k: q * (1 << 29) >= k * (1 << 29),
    ],
)
def test_a_near_miss_stays_a_condition(function):
    assert mask_of(function).conditions
