"""Groups of members that run as one kernel, in a dependency graph that merging keeps acyclic."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from stablehlo_lowering.ir.addressing import domain as domains
from stablehlo_lowering.ir.addressing.domain import Domain
from stablehlo_lowering.ir.graph import Op, Value
from stablehlo_lowering.kernels.fused import limits
from stablehlo_lowering.schedule.fusion.members import Member


class Group:
    """Members on one domain, or with none, the unfusable `op`. `rank` is a topological order."""

    def __init__(self, op: Op, members: list[Member], rank: int) -> None:
        self.op = op
        self.members = members
        self.rank = rank
        self.domain: Domain = members[0].body.domain if members else ()
        # Dictionaries serve as ordered sets, so that one graph always gives the same kernels.
        self.before: dict[Group, None] = {}
        self.after: dict[Group, None] = {}

    @property
    def operations(self) -> list[Op]:
        return [member.op for member in self.members] or [self.op]

    @property
    def size(self) -> int:
        return domains.size_of(self.domain)

    @property
    def reduces(self) -> bool:
        return any(axis.reduced for axis in self.domain)

    def follow(self, other: Group) -> None:
        if other is not self:
            self.after[other] = other.before[self] = None

    def absorb(self, other: Group, domain: Domain, order: list[Group]) -> None:
        """Takes over the other's members and edges. `order` is what `adjacent_order` gave."""
        for group, rank in zip(order, sorted(x.rank for x in order), strict=True):
            group.rank = rank
        self.domain, self.members, other.members = domain, self.members + other.members, []
        for group in other.after:
            del group.before[other]
            self.follow(group)
        for group in other.before:
            del group.after[other]
            group.follow(self)


def _pattern(domain: Domain) -> Domain:
    return domains.coarsest((axis.size, axis.reduced) for axis in domain)


def shared_domain(a: Group, b: Group) -> Domain | None:
    """The domain on which one kernel can run both, if there is one."""
    if not a.members or not b.members:
        return None
    if b.reduces:
        a, b = b, a
    if b.reduces and _pattern(a.domain) != _pattern(b.domain):
        return None
    if b.size not in (a.size, domains.size_of(domains.kept(a.domain))):
        return None
    domain = domains.common_refinement(a.domain, b.domain)
    can_share = domain is not None and _can_share_kernel(a.members + b.members, domain)
    return domain if can_share else None


def _can_share_kernel(members: list[Member], domain: Domain) -> bool:
    """Whether each member needs from the others only what its own iteration has computed."""
    if sum(x.calls for x in members) > limits.MOST_CALLS:
        return False
    size = domains.size_of(domain)
    wide = [x for x in members if domains.size_of(x.body.domain) == size]
    computed = {value for member in members for value in member.computes}
    written = {piece.target for member in members for piece in member.pieces}
    overwritten = [x.overwrites for x in members if x.overwrites is not None]
    if written.intersection(overwritten):
        return False
    pattern, arrays = _pattern(domain), set[Value]()
    for member in members:
        for value, spread in member.reads:
            if value in overwritten and value is not member.overwrites:
                return False
            if value not in written:
                arrays.add(value)
                continue
            if value not in computed or spread is None:
                return False
            # A value may be repeated only over the axes that the kernel reduces.
            if any(axis.reduced for axis in spread) and not (spread == pattern and member in wide):
                return False
    placed = sum(bool(x.pieces[0].placement) for x in members)
    return placed + sum(x.size > 1 for x in arrays) <= limits.MOST_ARRAYS


def _reach(
    starts: Iterable[Group], edges: Callable[[Group], Iterable[Group]], low: int, high: int
) -> list[Group] | None:
    """The groups ranked between the bounds that can be reached; None if one at a bound can."""
    found = dict.fromkeys(x for x in starts if low < x.rank < high)
    stack = list(found)
    while stack:
        for group in edges(stack.pop()):
            if group.rank in (low, high) or len(found) > limits.MOST_VISITED:
                return None
            if low < group.rank < high and group not in found:
                found[group] = None
                stack.append(group)
    return sorted(found, key=lambda x: x.rank)


def adjacent_order(a: Group, b: Group) -> list[Group] | None:
    """How to rerank, as Pearce and Kelly do, so that one can stand for both. None on a cycle."""
    first, last = sorted((a, b), key=lambda x: x.rank)
    later = _reach(first.before, lambda x: x.before, first.rank, last.rank)
    if later is None:
        return None
    earlier = _reach(last.after, lambda x: x.after, first.rank, last.rank)
    return None if earlier is None else [*earlier, a, b, *later]
