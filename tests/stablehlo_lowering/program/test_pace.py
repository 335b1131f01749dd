"""The closed forms for the device's idle time agree with two clocks that take every step."""

import random

import pytest

from stablehlo_lowering.program.pace import WAIT, Pace


def random_steps(rng, depth, waits):
    """A pace, and the same steps written out. Each is (host, device), or None for a wait."""
    pace, steps = Pace(), []
    for _ in range(rng.randrange(1, 5)):
        if depth and rng.random() < 0.4:
            (inner, unrolled), count = random_steps(rng, depth - 1, waits), rng.randrange(6)
            pace, steps = pace.then(inner.repeated(count)), steps + unrolled * count
        elif waits and rng.random() < 0.25:
            pace, steps = pace.then(WAIT), [*steps, None]
        else:
            step = rng.randrange(20), rng.randrange(20)
            pace, steps = pace.then(Pace.of_step(*step)), [*steps, step]
    return pace, steps


def idle_time(steps):
    host = device = idle = 0
    for step in steps:
        if step is None:
            host = device
        else:
            host += step[0]
            idle += max(host - device, 0)
            device = max(host, device) + step[1]
    return idle


@pytest.mark.parametrize("waits", [False, True])
def test_idle_time_is_that_of_one_more_run(waits):
    rng = random.Random(0)
    for _ in range(300):
        pace, steps = random_steps(rng, 3, waits)
        assert pace.idle_in_each_repeat == idle_time(steps * 3) - idle_time(steps * 2)
