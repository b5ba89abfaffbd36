"""How the few-row kernel divides its projections. The thresholds come from an H100."""

import dataclasses
from collections.abc import Sequence

from jax.experimental import pallas as pl

from jaxkern._common import device
from jaxkern._gpu import lanes
from jaxkern._weights.config import ProjectionConfig
from jaxkern._weights.formats.layout import BLOCK, TILE
from jaxkern._weights.projection import Projection, weights_of
from jaxkern._weights.weight import QuantizedWeight

PANEL = 8  # Rows of x in one `warps.mma`.
MAX_PANELS = 2
SPAN = lanes.WARPS * BLOCK  # The columns that a warpgroup takes in one turn.

_MAX_UNITS = 3  # They leave each thread 168 registers.


@dataclasses.dataclass(frozen=True)
class Plan:
    panels: int  # Of x, in each block.
    passes: int
    unit_tiles: int  # Of 16 rows of a weight, in a unit of work.
    splits: int  # Of K, each with sums of its own.
    warpgroups: int  # That share a unit's splits.
    block_units: int = 1  # Units in a thread block, which work apart as separate blocks would.
    queued: bool = False  # Whether units of two quantised tiles load through shared memory. It needs a single pass.
    serial_splits: bool = False  # Whether a warpgroup keeps one split's sums in registers, not both.

    def tiles(self, projection: Projection) -> int:
        """How many tiles of its outputs a unit of work makes.

        A gate/up pair has two tiles in each, and two dense tiles would raise the whole launch's registers.
        """
        return self.unit_tiles if projection.up is None and isinstance(projection.weight, QuantizedWeight) else 1

    def units(self, projection: Projection) -> int:
        return pl.cdiv(projection.weight.shape[0], TILE * self.tiles(projection))


def plan(rows: int, columns: int, projections: Sequence[Projection], config: ProjectionConfig) -> Plan:
    panels = min(pl.cdiv(rows, PANEL), MAX_PANELS)
    passes, splits = pl.cdiv(rows, panels * PANEL), min(pl.cdiv(columns, SPAN), 2)
    weights = [weight for projection in projections for weight in weights_of(projection)]
    tiles_per_sm = passes * sum(pl.cdiv(weight.shape[0], TILE) for weight in weights) / device.sm_count()
    packed = [weight for weight in weights if isinstance(weight, QuantizedWeight)]
    fills_one_wave = len(weights) == 1 and (panels, passes, splits) == (2, 1, 2) and 4 < tiles_per_sm <= 6
    overridden = config.slabs or config.warpgroups
    # Codes under 4 bits gain nothing from units of three tiles, and a format with room for the queue gains more there.
    if fills_one_wave and not overridden and any(w.codec.bits >= 4 and not w.codec.few_registers for w in packed):
        # With two panels the reads of x weigh most, and three tiles share them. Two units cap the registers at 128.
        return Plan(panels, passes, unit_tiles=3, splits=splits, warpgroups=2, block_units=2)
    # A second wave of blocks costs a third more, and registers may leave room for only four on an SM.
    # Two tiles halve the number of blocks, and also the reads of x.
    unit_tiles = config.slabs or (2 if tiles_per_sm > (4 if len(weights) == 1 else _MAX_UNITS) else 1)
    # With SMs to spare, the time is a chain of memory latencies, and a second warpgroup halves it.
    warpgroups = config.warpgroups or (2 if tiles_per_sm <= 2 else 1)
    chosen = Plan(panels, passes, unit_tiles, splits, min(warpgroups, splits))
    # Wider codes keep memory busy as they are. With a second panel, the queue leaves room for only three blocks on an
    # SM, and a second split's sums take most formats past 128 registers.
    has_room = panels == 1 or (fills_one_wave and any(weight.codec.few_registers for weight in packed))
    if has_room and (unit_tiles, chosen.warpgroups) == (2, 1) and any(weight.codec.bits <= 4 for weight in packed):
        chosen = dataclasses.replace(chosen, queued=True)
    elif (len(weights), panels, chosen.warpgroups) == (1, 2, 1):
        chosen = dataclasses.replace(chosen, serial_splits=True)
    # Dense weights need few registers, and small blocks keep memory busy while others start and end.
    if chosen.warpgroups > 1 or len(weights) == 1 or (panels == 1 and not packed):
        return chosen
    # Left to itself, ptxas gives a mix of formats some 200 registers. A wide block is the only way to cap them.
    units_per_sm = pl.cdiv(passes * sum(map(chosen.units, projections)), device.sm_count())
    return dataclasses.replace(chosen, block_units=min(units_per_sm, _MAX_UNITS))
