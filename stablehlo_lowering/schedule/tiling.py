"""Gives each fusion its tile."""

from dataclasses import replace

from stablehlo_lowering.kernels.fused.tiling import best_tile
from stablehlo_lowering.schedule.task import Block, Task
from stablehlo_lowering.target import Target


def choose_tiles(block: Block, target: Target) -> Block:
    def tiled(task: Task) -> Task:
        if task.body is not None:
            return replace(task, tile=best_tile(task.body, target)[0])
        return replace(task, blocks=tuple(choose_tiles(x, target) for x in task.blocks))

    return block.map_tasks(tiled)
