"""Keeps attention's scores out of memory, forward and backward.

`regions` finds each attention in the graph as it was imported. If `matching` can prove that it is
one that the vendor's operator computes, `plan` and `fused` call that, or with few queries,
`decoding` calls a kernel of ours. `sweeps` takes most other forms, in kernels that hold the
user's arithmetic. `blocks` runs the rest a block of queries at a time. Before all that,
`unstacking` and `sinking` undo what `scan` did to it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from graphlib import CycleError

from stablehlo_lowering.ir.graph import Graph, Value
from stablehlo_lowering.ir.location import Remark
from stablehlo_lowering.kernels.attention import blocks, scans
from stablehlo_lowering.kernels.attention.decoding import decoded
from stablehlo_lowering.kernels.attention.decoding_plan import plan_decoding
from stablehlo_lowering.kernels.attention.fused import fused
from stablehlo_lowering.kernels.attention.plan import make_plan
from stablehlo_lowering.kernels.attention.regions import (
    Region,
    UnknownFormError,
    Users,
    find_regions,
)
from stablehlo_lowering.kernels.attention.scales import with_scales_folded
from stablehlo_lowering.kernels.attention.sinking import with_masks_sunk
from stablehlo_lowering.kernels.attention.softmax import read_attention
from stablehlo_lowering.kernels.attention.substitution import Substitute, substituted
from stablehlo_lowering.kernels.attention.sweeps import in_sweeps
from stablehlo_lowering.kernels.attention.terms import Terms, with_terms
from stablehlo_lowering.kernels.attention.unstacking import with_scores_unstacked
from stablehlo_lowering.target import Target

# The operator works on tiles of 128 queries, and a call costs about as much as ten small kernels.
QUERY_TILE, FEWEST_KEYS, FEWEST_SCORES = 128, 64, 1 << 18
FEW_QUERIES = QUERY_TILE // 2


def fuse_attention(graph: Graph, target: Target, remarks: list[Remark]) -> Graph:
    """Adds a remark for each attention, which says what became of it and why."""
    if not any(op.name == "exponential" for op in graph.walk()):
        return graph
    graph = with_masks_sunk(with_scores_unstacked(graph, lambda x: not _why_too_small(x)))
    inner = {
        op: new
        for op in graph.ops
        if (new := tuple(fuse_attention(x, target, remarks) for x in op.regions)) != op.regions
    }
    users = Users(graph)
    regions = list(find_regions(graph, users))
    stages = functools.cache(lambda: blocks.find_stages(graph, regions))
    substitutes: list[Substitute] = []
    outcomes = []
    for region in regions:
        try:
            found, outcome = _fused(region, users, stages, target)
            substitutes += found
            outcomes.append(outcome)
        except UnknownFormError as reason:
            if _is_stacked(region, users) and not _why_too_small(region):
                outcomes.append("stored, because a scan keeps its scores; use jax.checkpoint")
            elif (rows := blocks.block_rows(region)) < region.query.size:
                substitutes += blocks.in_blocks(region, stages())
                outcomes.append(f"in blocks of {rows} queries, because {reason}")
            else:
                outcomes.append(f"in one block, because {reason}")
    try:
        graph = substituted(graph, substitutes, inner) if substitutes or inner else graph
    except CycleError:
        graph = substituted(graph, [], inner)
        outcomes = ["stored, because an attention's operands depend on its results"] * len(regions)
    for region, outcome in zip(regions, outcomes, strict=True):
        remarks.append(Remark(str(region), region.scores.op.location, outcome))
    return graph


def _has_few_queries(region: Region) -> bool:
    queries = region.query.size
    return not region.has_own_queries or (queries <= FEW_QUERIES and 4 * queries < region.key.size)


def _why_too_small(region: Region) -> str | None:
    if _has_few_queries(region):
        return "it has too few queries to gain from fusing"
    if region.key.size < FEWEST_KEYS or region.scores.value.size < FEWEST_SCORES:
        return "it is too small to gain from fusing"
    return None


def _fused(
    region: Region, users: Users, stages: Callable[[], Mapping[Value, int]], target: Target
) -> tuple[list[Substitute], str]:
    """The first plan that takes the region, and what to tell the user."""

    def for_few_queries(terms: Terms) -> tuple[list[Substitute], str]:
        _require("decoding_attention", target)
        plan = plan_decoding(terms, read_attention(terms), users, target)
        return [decoded(plan)], "fused as a decoding kernel"

    def for_many_queries(terms: Terms) -> tuple[list[Substitute], str]:
        try:
            _require("flash_attention", target)
            call = make_plan(terms, with_scales_folded(read_attention(terms), users), users, target)
        except UnknownFormError as reason:
            if region.key.size <= QUERY_TILE and blocks.block_rows(region) == region.query.size:
                raise  # Its scores stay in the L2 cache, and our kernels would mostly be starting.
            _require("attention_kernels", target)
            sweeps = in_sweeps(terms, users, stages(), target)
            return sweeps, f"fused as generated kernels, because {reason}"
        return list(fused(call)), "fused as FlashAttentionScore"

    if _has_few_queries(region):
        return with_terms(region, for_few_queries)
    if smallness := _why_too_small(region):
        raise UnknownFormError(smallness)
    return with_terms(region, for_many_queries)


def _require(feature: str, target: Target) -> None:
    if feature in target.disabled:
        raise UnknownFormError(f"JAX_NPU_DISABLE names {feature}")


def _is_stacked(region: Region, users: Users) -> bool:
    return any(
        user is not None and user.name == scans.WRITE
        for x in region.escapes
        if region.is_score_like(x)
        for user in users[x.value]
    )
