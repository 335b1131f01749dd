"""A compilation slows the cycle collector, and leaves it as it found it."""

import gc

import pytest

from jax_npu._garbage import collected_seldom


@pytest.fixture(autouse=True)
def _thresholds_restored():
    before = gc.get_threshold()
    yield
    gc.set_threshold(*before)


@pytest.mark.parametrize(("usual", "is_slowed"), [(700, True), (0, False), (10**7, False)])
def test_the_pace_returns_after_overlapping_compilations_that_fail(usual, is_slowed):
    gc.set_threshold(usual)
    with pytest.raises(KeyError), collected_seldom():
        with collected_seldom():
            pass
        during = gc.get_threshold()[0]
        raise KeyError
    assert (during > usual) == is_slowed
    assert gc.get_threshold()[0] == usual
