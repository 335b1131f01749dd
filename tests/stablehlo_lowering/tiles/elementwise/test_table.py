import pytest

from stablehlo_lowering.ir.definitions import ELEMENTWISE
from stablehlo_lowering.ir.dtypes import BF16, BOOL, F32, F64, I32, U8
from stablehlo_lowering.tiles.elementwise import OPERATIONS


@pytest.mark.parametrize("dtype", [BOOL, U8, I32, BF16, F32, F64], ids=str)
def test_there_is_code_for_exactly_what_is_defined(dtype):
    defined = {name for name, definition in ELEMENTWISE.items() if definition.supports(dtype)}
    assert {name for name, forms in OPERATIONS.items() if forms.function(dtype)} == defined
