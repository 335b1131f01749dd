"""Writes a small reducer of pairs as text, by which a known one is recognised."""

from stablehlo_lowering.ir.graph import Graph, Value


def spelled(body: Graph) -> list[str]:
    """Each result, as a function of the pairs (a, i) and (b, j)."""

    def spell(value: Value) -> str:
        if value.op is None:
            return "aibj"[body.parameters.index(value)]
        operands = " ".join(map(spell, value.op.operands))
        return f"{value.op.attrs.get('direction', value.op.name)}({operands})"

    return [*map(spell, body.results)]
