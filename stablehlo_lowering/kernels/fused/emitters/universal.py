"""The emitter that takes anything: scalar code fetches, vector code computes, DMA stores."""

from stablehlo_lowering.ir.addressing.domain import kept
from stablehlo_lowering.kernels.fused.body import Expression, Store, TileShape
from stablehlo_lowering.kernels.fused.emitters.emitter import Axes, Emitter, Patch
from stablehlo_lowering.tiles import Buffer, elementwise
from stablehlo_lowering.tiles.elementwise import Lanes

_BYTES_PER_LANE = 768  # Room for the longest fusion, with nothing reused.


class UniversalEmitter(Emitter):
    """One output for each lane of a 1-D tile. Reductions take one element at a time."""

    kind = "universal"

    def adapt_tile(self, chosen: TileShape) -> TileShape:
        lanes = max(self.k.target.buffer_bytes // _BYTES_PER_LANE // 32 * 32, 32)
        return dict.fromkeys(kept(self.body.domain)[-1:], lanes)

    def load(self, buffer: Buffer, expression: Expression, axes: Axes) -> Lanes:
        tile = self.by_lane(expression.index, axes, buffer.element, buffer.read)
        return elementwise.widen(tile, expression.value.dtype)

    def store(self, buffer: Buffer, store: Store, patch: Patch) -> None:
        index, (axis,) = store.index, patch.axes
        if index.terms[axis] == 1:
            buffer.store(
                elementwise.narrow(patch.lanes), self.address(index), extent=[self.extent[axis]]
            )
        else:
            self.store_by_lane(buffer, index, patch)
