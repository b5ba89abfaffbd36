"""Overrides for the heuristics of the paged-attention kernels."""

import dataclasses
from typing import NamedTuple

from jaxkern._common import checks, device


@dataclasses.dataclass(frozen=True, kw_only=True)
class PagedAttentionConfig:
    """How the kernels cut up their work. The fields are free to change between releases; the XLA form ignores them.

    Attributes:
        tile_keys: the most keys in a tile, 64 or 128. Heads above 128 always take 64. Triton ignores it.
        blocks: how many thread blocks to fill by splitting long contexts. `None` is one for each SM; 1 never splits.
        min_split_keys: no context is split into pieces shorter than this.
        scratch_bytes: how much of a quantised cache a prefill or a backward pass unpacks at a time. It always takes
            at least one sequence.
    """

    tile_keys: int = 128
    blocks: int | None = None
    min_split_keys: int = 256
    scratch_bytes: int = 2**29

    def __post_init__(self) -> None:
        if checks.integer("tile_keys", self.tile_keys) not in (64, 128):
            raise ValueError(f"tile_keys is {self.tile_keys}; it should be 64 or 128")
        if self.blocks is not None:
            checks.integer("blocks", self.blocks)
        checks.integer("min_split_keys", self.min_split_keys)
        checks.integer("scratch_bytes", self.scratch_bytes)


class Tuning(NamedTuple):
    """A `PagedAttentionConfig` with nothing left open."""

    tile_keys: int
    blocks: int
    min_split_keys: int
    scratch_bytes: int

    @staticmethod
    def of(config: PagedAttentionConfig) -> "Tuning":
        return Tuning(config.tile_keys, config.blocks or device.sm_count(), config.min_split_keys, config.scratch_bytes)
