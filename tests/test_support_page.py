from jaxlib.mlir.dialects import stablehlo

from docs import support_page
from stablehlo_lowering.tiles.elementwise import OPERATIONS


def test_the_page_is_current():
    assert support_page.PAGE.read_text() == support_page.page(), "run python docs/support_page.py"


def test_the_page_accounts_for_every_stablehlo_operation():
    classes = (x for x in vars(stablehlo).values() if hasattr(x, "OPERATION_NAME"))
    defined = {x.OPERATION_NAME.removeprefix("stablehlo.") for x in classes}
    refused = " ".join(support_page.REFUSED.values()).split()
    assert not defined - {*OPERATIONS, *support_page.other_operations(), *refused}
