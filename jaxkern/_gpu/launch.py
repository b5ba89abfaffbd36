"""Launches a kernel whose many, partly optional, arguments go by name."""

import math
import types
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._gpu import branches

type Refs = types.SimpleNamespace

SHARED_BYTES = 227 * 1024  # The most that a block can have.
CLUSTER = "cluster"  # The axis along a cluster's blocks, for `lax.axis_index` and `collective_axes`.


def launch(
    name: str,
    body: Callable[..., None],
    *,
    grid: tuple[int, ...],
    inputs: Mapping[str, Any],
    outputs: Mapping[str, jax.ShapeDtypeStruct | None],
    scratch: Mapping[str, Any] = types.MappingProxyType({}),
    reduction_bytes: int = 0,
    warpgroups: int = 1,
    cluster: int = 1,
) -> dict[str, jax.Array]:
    """Runs `body(refs, *position)` at each position of the grid, and returns the outputs by name.

    `refs` has an attribute for every input, output and scratch buffer, which is `None` where that entry is. The grid
    is flattened, last axis fastest, so no axis is limited to 65,535. Pallas adds no barriers of its own: a warp sees
    another's writes to shared memory only after `commit_smem` or a barrier. A sum across warps needs
    `reduction_bytes` of it, and Pallas allows one only in a block of one warpgroup. Each position gets a `cluster` of
    blocks, which run at the same time and can share their copies.
    """
    groups: tuple[Mapping[str, Any], ...] = (inputs, outputs, scratch)
    absent = {key: None for group in groups for key in group}
    given, wanted, allocated = ({key: x for key, x in group.items() if x is not None} for group in groups)

    def kernel(*refs: Any) -> None:
        named = dict(zip([*given, *wanted, *allocated], refs, strict=True))
        body(types.SimpleNamespace(**absent | named), *unravel(lax.axis_index("block"), grid))

    launcher = plgpu.kernel(
        kernel,
        out_type=tuple(wanted.values()),
        scratch_types=tuple(allocated.values()),
        grid=(math.prod(grid),),
        grid_names=("block",),
        cluster=(cluster,) if cluster > 1 else (),
        cluster_names=(CLUSTER,) if cluster > 1 else (),
        num_threads=None if reduction_bytes else warpgroups,
        thread_name=None if reduction_bytes else "warpgroup",
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(
            approx_math=True,
            unsafe_no_auto_barriers=True,
            reduction_scratch_bytes=reduction_bytes,
            lowering_semantics=plgpu.LoweringSemantics.Lane,
        ),
    )
    return dict(zip(wanted, branches.call(launcher, *given.values()), strict=True))


def warpgroup() -> jax.Array:
    """The index of the calling warpgroup in its block."""
    return lax.axis_index("warpgroup")


def divide(x: jax.Array, n: int) -> tuple[jax.Array, jax.Array]:
    """`divmod` for a non-negative index, without the sign corrections of `//` and `%`."""
    return lax.div(x, x.dtype.type(n)), lax.rem(x, x.dtype.type(n))


def unravel(index: jax.Array, shape: tuple[int, ...]) -> list[jax.Array]:
    """The position in a row-major array of its element number `index`."""
    position = []
    for size in shape[:0:-1]:
        index, rest = divide(index, size)
        position.append(rest)
    return [index, *position[::-1]]
