"""Where a scan's producer gets each chunk's WY factors: `solve` and the table of gates."""

import dataclasses
from typing import Any

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._delta_rule.mosaic import prepare
from jaxkern._delta_rule.mosaic.chunks import Dims, Prepared
from jaxkern._flash.scale import Scale, read_scale
from jaxkern._gpu.launch import Refs
from jaxkern._gpu.ptx import Ref


@dataclasses.dataclass(frozen=True)
class Loaded:
    """From memory, where the `prepare` kernel left them."""

    prepared: Prepared
    computed = False

    @property
    def by_channel(self) -> bool:
        """Whether q, k and P come from here too, as they do for a gate on each channel."""
        return self.prepared.decayed is not None

    @property
    def inputs(self) -> dict[str, jax.Array | None]:
        return self.prepared._asdict()

    def outputs(self, dims: Dims, dtype: Any) -> dict[str, jax.ShapeDtypeStruct]:
        return {}

    def fetch(self, refs: Refs, item: jax.Array, stage: Any, barrier: Ref) -> None:
        plgpu.copy_gmem_to_smem(refs.solve.at[item], stage.solve, barrier)
        plgpu.copy_gmem_to_smem(refs.gates.at[item], stage.gates, barrier)
        if not self.by_channel:
            return
        for n, target in enumerate((stage.q, stage.k, stage.written)):
            for panel in range(0 if target is None else target.shape[0]):
                plgpu.copy_gmem_to_smem(refs.decayed.at[item, n, panel], target.at[panel], barrier)
        if stage.products is not None:
            plgpu.copy_gmem_to_smem(refs.products.at[item], stage.products, barrier)

    def complete(self, refs: Refs, item: jax.Array, stage: Any) -> None:
        """They arrive complete."""

    def wait_saved(self) -> None:
        """Nothing is saved."""


@dataclasses.dataclass(frozen=True)
class Computed:
    """The producer does `prepare`'s work itself. Its block must hold all of a head's state."""

    raw: jax.Array  # From `prepare.raw_gates`.
    scale: Scale
    normalize: bool
    keep: bool  # Whether the kernel also returns the fields of `Prepared`.
    computed = True
    by_channel = False

    @property
    def inputs(self) -> dict[str, jax.Array]:
        return {"raw": self.raw}

    def outputs(self, dims: Dims, dtype: Any) -> dict[str, jax.ShapeDtypeStruct]:
        return prepare.result_types(dims, dtype) if self.keep else {}

    def fetch(self, refs: Refs, item: jax.Array, stage: Any, barrier: Ref) -> None:
        plgpu.copy_gmem_to_smem(refs.raw.at[item], stage.raw_gates, barrier)

    def complete(self, refs: Refs, item: jax.Array, stage: Any) -> None:
        keys = prepare.key_head(stage.q if self.normalize else None, stage.k, stage.gates)
        growth = prepare.value_head(
            keys, stage.raw_gates, read_scale(self.scale, refs.scale), stage.gates, stage.solve, refs.work
        )
        if self.keep:
            prepare.save(refs, item, stage.gates, stage.solve, growth)

    def wait_saved(self) -> None:
        """After this, the stage may be filled again."""
        if self.keep:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)


type Factors = Loaded | Computed
