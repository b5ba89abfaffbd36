"""Sends each step's results from a consumer's registers to memory, through staging tiles of its own."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._delta_rule.mosaic import chunks, steps
from jaxkern._delta_rule.mosaic.blocks import Block, Pass
from jaxkern._delta_rule.mosaic.chunks import CHUNK
from jaxkern._gpu.ptx import Ref
from jaxkern._gpu.sm90 import tiles
from jaxkern._gpu.sm90.wgmma import Tile

type Writer = Callable[[Block, Ref, jax.Array, jax.Array], None]


def write_whole(block: Block, tile: Ref, token: jax.Array, panel: jax.Array) -> None:
    """For a sequence that has its row to itself."""
    plgpu.copy_smem_to_gmem(tile, chunks.panel(block.refs.out, block.span.row, token, panel))


def write_clipped(block: Block, tile: Ref, token: jax.Array, panel: jax.Array) -> None:
    """Where the tokens after a sequence's end belong to another."""
    left = block.span.start + block.span.length - token
    pl.when(left >= CHUNK)(lambda: write_whole(block, tile, token, panel))

    @pl.when(left < CHUNK)
    def _() -> None:
        tiles.copy_rows(tile, block.refs.out.at[block.span.row, :, pl.ds(panel * tiles.SIZE, tiles.SIZE)], token, left)


@dataclasses.dataclass(frozen=True)
class Epilogue:
    job: Pass
    write: Writer | None = None  # Of the tokens. Without one, only the last state matters.
    keep: bool = False  # Also store each chunk's state, and going forward E, for the gradient kernel.

    @property
    def state_in_shared(self) -> bool:
        """At 256 key channels, registers have no room for a 16-bit copy of the state."""
        return self.job.dims.key_panels > 2

    @property
    def token_tiles(self) -> int:
        return 0 if self.write is None else 1 + (self.keep and not self.job.reverse)

    @property
    def separate_staging(self) -> bool:
        """Whether there is room for states and tokens to leave through tiles of their own."""
        return self.keep and self.job.consumers == 1 and not self.state_in_shared

    @property
    def staging_tiles(self) -> int:
        """For each consumer."""
        for_state = self.job.dims.key_panels if self.keep or self.state_in_shared else 0
        return for_state + self.token_tiles if self.separate_staging else max(for_state, self.token_tiles)

    def kept(self, dtype: Any) -> dict[str, jax.ShapeDtypeStruct | None]:
        """The kernel's outputs for `keep`."""
        dims = self.job.dims
        by_item = lambda *shape: jax.ShapeDtypeStruct((dims.items, dims.value_panels, *shape, *tiles.SHAPE), dtype)
        return {
            "states": by_item(dims.key_panels) if self.keep else None,
            "errors": by_item() if self.token_tiles == 2 else None,
        }

    def at(self, block: Block, consumer: jax.Array, n: jax.Array) -> steps.Results:
        return _Results(self, block, consumer, n)


@dataclasses.dataclass(frozen=True)
class _Results:
    epilogue: Epilogue
    block: Block
    consumer: jax.Array
    n: jax.Array

    @property
    def wanted(self) -> bool:
        return self.epilogue.write is not None

    @property
    def _panel(self) -> jax.Array:
        return self.block.first_panel + self.consumer

    def _stage(self, values: Sequence[Any], *, tokens: bool) -> Ref:
        """Writes a state, or tokens transposed, once the copies that read those tiles have left."""
        first, others = 0, 0
        if self.epilogue.separate_staging:  # The other kind's copies are the latest, and may go on.
            first, others = (self.block.job.dims.key_panels, 1) if tokens else (0, self.epilogue.token_tiles)
        staged = self.block.refs.staging.at[self.consumer, pl.ds(first, len(values))]
        plgpu.wait_smem_to_gmem(others, wait_read_only=True)
        for n, value in enumerate(values):
            tiles.store(staged.at[n], value, transposed=tokens)
        plgpu.commit_smem()
        return staged

    def state_operands(self, state: steps.State) -> Sequence[jax.Array | Tile]:
        narrow = [tile.astype(self.block.refs.k.dtype) for tile in state]
        return chunks.operands(self._stage(narrow, tokens=False)) if self.epilogue.state_in_shared else narrow

    def save_state(self, operands: Sequence[jax.Array | Tile]) -> None:
        refs, in_shared = self.block.refs, self.epilogue.state_in_shared
        if self.epilogue.keep:
            staged = refs.staging.at[self.consumer] if in_shared else self._stage(operands, tokens=False)
            plgpu.copy_smem_to_gmem(staged, refs.states.at[self.block.item(self.n), self._panel])

    def save_tokens(self, out: jax.Array, errors: jax.Array | None = None) -> None:
        block, refs, write = self.block, self.block.refs, self.epilogue.write
        assert write is not None
        staged = self._stage([out] if refs.errors is None else [out, errors], tokens=True)
        if refs.errors is not None:
            plgpu.copy_smem_to_gmem(staged.at[1], refs.errors.at[block.item(self.n), self._panel])
        write(block, staged.at[0], block.target(self.n), block.head * block.job.dims.value_panels + self._panel)
