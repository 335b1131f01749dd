"""`lax.ragged_all_to_all`, which sends each peer runs of rows whose lengths are on the device."""

from __future__ import annotations

import math

from stablehlo_lowering.ir import dtypes, ops
from stablehlo_lowering.ir.graph import Op, Rules, Value
from stablehlo_lowering.passes.legalize.peers import Peers
from stablehlo_lowering.program import RaggedAllToAll
from stablehlo_lowering.target import current_target

RULES = Rules()


@RULES.rule("@ragged_all_to_all")
def _ragged_all_to_all(op: Op) -> Value:
    target = current_target()
    operand, output, *indices = op.operands
    groups = op["mhlo.backend_config"]["replica_groups"]
    ranks, (entries,) = len(groups[0]), indices[0].shape
    if entries % ranks:
        raise op.unsupported(f"its {entries} offsets do not divide among {ranks} devices")
    if not (operand.size and output.size):
        return output

    send_offsets, send_sizes, offsets_at_peers, receive_sizes = (
        ops.convert(x, dtypes.I32) for x in indices
    )
    # JAX tells the sender where its rows will land, but HCCL must be told by the receiver.
    by_peer = ops.split_axis(offsets_at_peers, 0, ranks)
    receive_offsets = ops.reshape(Peers(groups, target).exchange(by_peer), (entries,))
    table = ops.concatenate([send_offsets, send_sizes, receive_offsets, receive_sizes], 0)
    step = RaggedAllToAll(
        label="",
        send=ops.operand_address(0),
        send_rows=operand.shape[0],
        receive=ops.result_address(0),
        receive_rows=output.shape[0],
        row_bytes=math.prod(operand.shape[1:]) * operand.dtype.itemsize,
        table=ops.operand_address(2),
        slices=entries // ranks,
        groups=groups,
        staging=ops.result_address(1),
    )
    operands = [operand, output, table]
    return ops.call_step(step, operands, [output.type] * 2, in_place={0: 1}, effect=True)[0]
