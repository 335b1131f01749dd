import re
from pathlib import Path

import pytest

from stablehlo_lowering.target import Target
from stablehlo_lowering.target.chips import CHIPS


@pytest.mark.parametrize("soc", ["Ascend910B5", "Ascend910B21", "Ascend910_9399", "Ascend950"])
def test_an_unknown_chip_is_not_taken_for_another(soc):
    with pytest.raises(ValueError, match=f"does not know the chip {soc}.*Ascend910B2"):
        Target.of(soc, 48)


def test_the_simulator_has_the_same_figures():
    header = (Path(__file__).parents[3] / "ascend_simulator/core/chip.h").read_text()
    rows = re.findall(r'\{"(Ascend\w+)", \d+, \d+, (\d+), (\d+), (\S+), (\S+)\}', header)
    assert len(rows) == 4
    for soc, gib, mib, clock, rate in rows:
        chip = CHIPS[soc]
        assert (chip.memory_bytes >> 30, chip.cache_bytes >> 20) == (int(gib), int(mib))
        assert (chip.clock_hz, chip.memory_rate) == (float(clock), float(rate))
