"""How the few-row kernel divides its projections. The thresholds come from an H100."""

import dataclasses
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

_MAX_TEAMS = 3  # They leave each thread 168 registers.


@dataclasses.dataclass(frozen=True)
class Plan:
    panels: int  # Of x, in each block.
    passes: int
    slabs: int
    strands: int
    warpgroups: int  # That split K.
    teams: int = 1  # Sets of those that work on their own slabs, as separate blocks would.
    queued: bool = False  # Whether units of two quantised slabs load through shared memory. It needs a single pass.
    strand_by_strand: bool = False  # Whether a warpgroup keeps one strand's sums in registers, not both.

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
    packed = [weight for weight in weights if isinstance(weight, QuantizedWeight)]
    fills_one_wave = len(weights) == 1 and (panels, passes, strands) == (2, 1, 2) and 4 < slabs_per_sm <= 6
    overridden = config.slabs or config.warpgroups
    # Codes under 4 bits gain nothing from units of three slabs, and a format with room for the queue gains more there.
    if fills_one_wave and not overridden and any(w.codec.bits >= 4 and not w.codec.few_registers for w in packed):
        # With two panels the reads of x weigh most, and three slabs share them. Two teams cap the registers at 128.
        return Plan(panels, passes, slabs=3, strands=strands, warpgroups=2, teams=2)
    # A second wave of blocks costs a third more, and registers may leave room for only four on an SM.
    # Two slabs halve the number of blocks, and also the reads of x.
    slabs = config.slabs or (2 if slabs_per_sm > (4 if len(weights) == 1 else _MAX_TEAMS) else 1)
    # With SMs to spare, the time is a chain of memory latencies, and a second warpgroup halves it.
    warpgroups = config.warpgroups or (2 if slabs_per_sm <= 2 else 1)
    chosen = Plan(panels, passes, slabs, strands, min(warpgroups, strands))
    # Wider codes keep memory busy as they are. With a second panel, the queue leaves room for only three blocks on an
    # SM, and a second strand's sums take most formats past 128 registers.
    has_room = panels == 1 or (fills_one_wave and any(weight.codec.few_registers for weight in packed))
    if has_room and (slabs, chosen.warpgroups) == (2, 1) and any(weight.codec.bits <= 4 for weight in packed):
        chosen = dataclasses.replace(chosen, queued=True)
    elif (len(weights), panels, chosen.warpgroups) == (1, 2, 1):
        chosen = dataclasses.replace(chosen, strand_by_strand=True)
    if chosen.warpgroups > 1 or len(weights) == 1:
        return chosen
    # Left to itself, ptxas gives a mix of formats some 200 registers. A wide block is the only way to cap them.
    units_per_sm = pl.cdiv(passes * sum(map(chosen.units, projections)), device.sm_count())
    return dataclasses.replace(chosen, teams=min(units_per_sm, _MAX_TEAMS))
