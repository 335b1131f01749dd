"""Each of our kernels is verified: a fault that is planted in its body is found."""

import pytest

from stablehlo_lowering.ir.kernel import Register
from stablehlo_lowering.tiles import KernelBuilder, designs
from tests.compiled_programs import program_of
from tests.kernel_kinds import KINDS


def first(body, *names):
    return next(x for x in body.walk() if x.name in names)


def store_another_type(body):
    first(body, "store").operands[1].element = "i16"


def store_an_undefined_tile(body):
    store = first(body, "store")
    tile, window = store.operands
    store.operands = Register(tile.element, tile.shape), window


def forget_a_carry(body):
    region = first(body, "loop").region
    region.results = [*region.results, region.parameters[0]]


FAULTS = {
    "another type": store_another_type,
    "not defined before": store_an_undefined_tile,
    "a carry changes": forget_a_carry,
}


@pytest.fixture
def plant(monkeypatch):
    def plant(kind, fault):
        def finish(k, name, finish=KernelBuilder.finish):
            if name == kind:
                fault(k.writer.regions[0])
            return finish(k, name)

        monkeypatch.setattr(KernelBuilder, "finish", finish)
        monkeypatch.setattr(designs, "_BUILT", {})

    return plant


@pytest.mark.parametrize("problem", FAULTS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_planted_fault_is_found(kind, problem, plant):
    plant(kind, FAULTS[problem])
    with pytest.raises(Exception, match=f"InvalidKernel: in {kind}, .*{problem}"):
        program_of(*KINDS[kind])


def test_a_flag_that_nobody_awaits_is_found(plant):
    plant("attention", lambda body: first(body, "signal").attrs.update(flag=9))
    with pytest.raises(Exception, match="awaits other flags"):
        program_of(*KINDS["attention"])
