"""Which projections take the few-row kernel, and how it divides them. The thresholds come from an H100."""

import dataclasses
import math
from collections.abc import Sequence

from jax.experimental import pallas as pl

from jaxkern._common import device
from jaxkern._hopper import lanes
from jaxkern._weights.config import ProjectionConfig
from jaxkern._weights.formats.layout import BLOCK, TILE
from jaxkern._weights.projection import Projection, weights_of
from jaxkern._weights.weight import QuantizedWeight

PANEL = 8  # Rows of x in one `lanes.mma`.
MAX_PANELS = 2
SPAN = lanes.WARPS * BLOCK  # The columns that a warpgroup takes in one turn.

# Every 16 rows cost a pass over the weight. About this many cost as much as unpacking it for XLA.
_MAX_FEW_ROWS = 96
# A dense weight needs no unpacking, so XLA is worth a launch of its own as soon as the weight is not tiny.
_SMALL_DENSE = 2**20
_MAX_TEAMS = 3  # They leave each thread 168 registers.


def has_few_rows(rows: int, projection: Projection, config: ProjectionConfig) -> bool:
    """It looks at no other projection, or the bits of this one would depend on them."""
    if config.max_few_rows is not None:
        return rows <= config.max_few_rows
    packed = any(isinstance(weight, QuantizedWeight) for weight in weights_of(projection))
    return rows <= (
        _MAX_FEW_ROWS if packed or math.prod(projection.weight.shape) <= _SMALL_DENSE else PANEL * MAX_PANELS
    )


@dataclasses.dataclass(frozen=True)
class Plan:
    panels: int  # Of x, in each block.
    passes: int
    slabs: int
    strands: int
    warpgroups: int  # That split K.
    teams: int = 1  # Warpgroups that work on their own slabs, as separate blocks would.

    def tiles(self, projection: Projection) -> int:
        """How many tiles of its outputs a unit of work makes.

        A gate/up pair has two slabs in each, and two dense slabs would raise the whole launch's registers.
        """
        return self.slabs if projection.up is None and isinstance(projection.weight, QuantizedWeight) else 1

    def units(self, projection: Projection) -> int:
        return pl.cdiv(projection.weight.shape[0], TILE * self.tiles(projection))


def plan(rows: int, columns: int, projections: Sequence[Projection], config: ProjectionConfig) -> Plan:
    panels = min(pl.cdiv(rows, PANEL), MAX_PANELS)
    passes, strands = pl.cdiv(rows, panels * PANEL), min(pl.cdiv(columns, SPAN), 2)
    weights = [weight for projection in projections for weight in weights_of(projection)]
    slabs_per_sm = passes * sum(pl.cdiv(weight.shape[0], TILE) for weight in weights) / device.sm_count()
    # A second wave of blocks costs a third more, and registers may leave room for only four on an SM.
    # Two slabs halve the number of blocks, and also the reads of x.
    slabs = config.slabs or (2 if slabs_per_sm > (4 if len(weights) == 1 else _MAX_TEAMS) else 1)
    # With SMs to spare, the time is a chain of memory latencies, and a second warpgroup halves it.
    warpgroups = config.warpgroups or (2 if slabs_per_sm <= 2 else 1)
    chosen = Plan(panels, passes, slabs, strands, min(warpgroups, strands))
    if chosen.warpgroups > 1 or len(weights) == 1:
        return chosen
    # Left to itself, ptxas gives a mix of formats some 200 registers. A wide block is the only way to cap them.
    units_per_sm = pl.cdiv(passes * sum(map(chosen.units, projections)), device.sm_count())
    return dataclasses.replace(chosen, teams=min(units_per_sm, _MAX_TEAMS))
