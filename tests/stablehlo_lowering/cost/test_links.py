"""Collectives' times, beside measurements and the formulas in HCCL's guide."""

import dataclasses

import pytest

from stablehlo_lowering.cost.links import collective_timing
from stablehlo_lowering.program import Address, Collective
from stablehlo_lowering.target import Target
from stablehlo_lowering.target.topology import Topology

LINK, NETWORK, STEP, MIB = 18.3 * 2**30, 20e9, 60e-6, 2**20


def seconds(name, kind, size, *groups):
    soc, seats = Topology.named(name)
    target = dataclasses.replace(Target.of(soc, 48), seats=tuple(seats))
    groups = tuple(map(tuple, groups or [range(len(seats))]))
    place = Address("arena", 0, 0)
    step = Collective("", kind, place, place, size, "int8", None, groups)
    return collective_timing(step, target).seconds


# From profiles in Ascend/msinsight, and the all-reduces of xiaowanCN/aiconfigurator-npu.
@pytest.mark.parametrize(
    ("name", "kind", "size", "microseconds", "error"),
    [
        ("Ascend910B4:1x2", "all_gather", 155_582_464, 8503.3, 0.05),
        ("Ascend910B4:1x2", "reduce_scatter", 311_164_928, 18583.3, 0.05),
        ("Ascend910B1:1x8", "all_gather", 20_971_520, 1139.7, 0.05),
        ("Ascend910B2:1x8", "all_reduce", 1_818_989_394, 25487.9, 0.05),
        ("Ascend910B2:1x4", "all_reduce", 16_777_216, 531.9, 0.05),
        ("Ascend910B2:1x8", "all_reduce", 2_000_000, 128.0, 0.1),
        ("Ascend910B2:1x8", "all_reduce", 131_072, 62.0, 0.2),
        ("Ascend910B2:1x2", "all_reduce", 8_192, 43.7, 0.2),
    ],
)
def test_one_server_follows_measurements(name, kind, size, microseconds, error):
    assert 1e6 * seconds(name, kind, size) == pytest.approx(microseconds, rel=error)


@pytest.mark.parametrize(
    ("name", "kind", "size", "expected"),
    [
        # A pipeline, in which the links hide behind the network.
        ("32x8", "all_gather", MIB, 31 * (STEP + MIB / NETWORK) + MIB / LINK),
        # Halving, with one card in each server, whether or not they are a power of two.
        ("32x1", "all_gather", MIB, 5 * STEP + 31 * MIB / NETWORK),
        ("24x1", "all_reduce", 24 * MIB, 2 * (5 * STEP + 23 * MIB / NETWORK)),
        # Too small for a pipeline: each card takes an eighth of the sum over the network.
        ("32x8", "all_reduce", 32 * MIB, 2 * (4 * MIB / LINK + 5 * STEP + 31 / 8 * MIB / NETWORK)),
        # Within each server, and then pairwise.
        ("16x8", "all_to_all", MIB, 16 * MIB / LINK + 15 * (STEP + 8 * MIB / NETWORK)),
    ],
)
def test_servers_follow_hccls_formulas(name, kind, size, expected):
    """The formulas leave out the start, which makes it only a little slower."""
    assert expected < seconds(f"Ascend910B2:{name}", kind, size) < 1.11 * expected


def test_uneven_servers_gain_nothing_from_their_links():
    uneven = seconds("Ascend910B2:2x8", "all_gather", MIB, range(12))
    assert uneven == seconds("Ascend910B2:12x1", "all_gather", MIB)
    assert uneven > 3 * seconds("Ascend910B2:2x6", "all_gather", MIB)


@pytest.mark.parametrize("kind", ["all_reduce", "all_gather", "reduce_scatter", "permute"])
def test_the_slowest_group_sets_the_time(kind):
    near, far = (seconds("Ascend910B2:2x8", kind, MIB, pair) for pair in ([0, 1], [7, 8]))
    assert near < far == seconds("Ascend910B2:2x8", kind, MIB, [0, 1], [7, 8])


def test_a_device_that_is_alone_only_copies():
    assert seconds("Ascend910B2:2x8", "permute", 1024, [3, 3]) < 10e-6


@pytest.mark.parametrize("kind", ["all_gather", "reduce_scatter", "all_to_all"])
def test_a_supernode_is_faster_than_the_network_but_not_than_its_published_rate(kind):
    one, two = (seconds(f"Ascend910_9382:{x}", kind, 16 * MIB) for x in ("8x16", "8x1x16"))
    assert 127 * 16 * MIB / 196e9 < one < two
