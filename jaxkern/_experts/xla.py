"""The three grouped products in XLA, each of which is the others' derivative.

    forward(x, w)      y[r] = w[e]·x[r]         for each row r of each group e, and 0 for other rows
    transposed(y, w)   x[r] = w[e]ᵀ·y[r]
    outer(y, x)        w[e] = Σ_r y[r]·x[r]ᵀ

Each is a loop over the tiles that the groups fill, so its work follows the rows, and only a few experts are unpacked at
a time. JAX cannot reverse a loop whose length is data, and `lax.ragged_dot` multiplies every row by every expert. So
the three are one primitive with rules of its own, which keeps `jvp` and higher derivatives.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxkern._common.masking import only
from jaxkern._common.transforms import vary_like
from jaxkern._experts import schedule
from jaxkern._experts.schedule import Groups
from jaxkern._weights.weight import QuantizedWeight, Weight

_STEP_WEIGHTS = 2**23  # How many weights one step of a loop may unpack, unless a single expert has more.
_HEIGHTS = 16, 512

_grouped = Primitive("jaxkern_grouped_product")


def multiply(x: jax.Array, w: Weight, groups: Groups) -> jax.Array:
    """`forward`, in the dtype of `x`."""
    return _bind("forward", x, w, groups, x.dtype)


def _bind(form: str, a: jax.Array, b: Weight, groups: Groups, dtype: Any) -> jax.Array:
    leaves, tree = jax.tree.flatten(b)
    return _grouped.bind(*groups, a, *leaves, form=form, tree=tree, dtype=jnp.dtype(dtype))


def _tiles(groups: Groups, rows: int, width: int) -> schedule.Tiles:
    """A multiple of `width` tiles, high enough for most groups, if the rows are spread evenly."""
    count = len(groups.starts)
    height = min(max(pl.next_power_of_2(3 * rows // (2 * count) + 1), _HEIGHTS[0]), _HEIGHTS[1], rows)
    return schedule.tiles_of(groups, pl.cdiv(schedule.most_tiles(rows, count, height), width) * width, height)


def _take(x: jax.Array, start: jax.Array, count: jax.Array, height: int) -> tuple[jax.Array, jax.Array]:
    """Each tile's row numbers, past the end where it has no row, and those rows or zeros."""
    place = lax.broadcasted_iota(jnp.int32, (*start.shape, height), start.ndim)
    live = place < count[..., None]
    rows = jnp.where(live, start[..., None] + place, len(x))
    return rows, only(live, x.at[rows].get(mode="clip"))


def _einsum(spec: str, a: jax.Array, b: jax.Array) -> jax.Array:
    wide = jnp.dtype(jnp.float64 if a.dtype == jnp.float64 else jnp.float32)
    precision = "highest" if a.dtype == wide else "default"
    return jnp.einsum(spec, a, b.astype(a.dtype), precision=precision, preferred_element_type=wide)


def _by_rows(x: jax.Array, w: Weight, groups: Groups, dtype: Any, *, transposed: bool) -> jax.Array:
    width = max(min(_STEP_WEIGHTS // math.prod(w.shape[1:]), len(x), w.shape[0]), 1)
    tiles = _tiles(groups, len(x), width)

    def step(n: jax.Array | int, y: jax.Array) -> jax.Array:
        group, start, count = lax.dynamic_slice_in_dim(tiles.fields, n * width, width, 1)
        rows, values = _take(x, start, count, tiles.height)
        picked = jax.tree.map(lambda leaf: leaf.at[group].get(mode="clip"), w)
        matrices = picked.dequantize() if isinstance(picked, QuantizedWeight) else picked
        products = _einsum("tmn,tnk->tmk" if transposed else "tmk,tnk->tmn", values, matrices)
        return y.at[rows].set(products.astype(dtype), mode="drop")

    zeros = vary_like(jnp.zeros((len(x), w.shape[2 if transposed else 1]), dtype), x)
    if tiles.fields.shape[1] == width:
        return step(0, zeros)
    return lax.fori_loop(0, (tiles.totals[-1] + width - 1) // width, step, zeros)


def _outer(y: jax.Array, x: jax.Array, groups: Groups, dtype: Any) -> jax.Array:
    tiles = _tiles(groups, len(x), 1)

    def step(n: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        (w, total), (group, start, count) = carry, tiles.fields[:, n]
        product = _einsum("mn,mk->nk", *(_take(operand, start, count, tiles.height)[1] for operand in (y, x)))
        total = jnp.where(start == groups.starts[group], 0, total) + product
        return lax.dynamic_update_index_in_dim(w, total.astype(dtype), group, 0), total

    shape, wide = (y.shape[1], x.shape[1]), jnp.float64 if y.dtype == jnp.float64 else jnp.float32
    zeros = vary_like((jnp.zeros((len(groups.starts), *shape), dtype), jnp.zeros(shape, wide)), x)
    return lax.fori_loop(0, tiles.totals[-1], step, zeros)[0]


def _run(starts: jax.Array, ends: jax.Array, a: jax.Array, *leaves: Any, form: str, tree: Any, dtype: Any) -> jax.Array:
    b, groups = jax.tree.unflatten(tree, leaves), Groups(starts, ends)
    if form == "outer":
        return _outer(a, b, groups, dtype)
    return _by_rows(a, b, groups, dtype, transposed=form == "transposed")


@functools.lru_cache(256)
def _result_type(*types: Any, **params: Any) -> Any:
    return jax.make_jaxpr(functools.partial(_run, **params))(*types).out_avals[0]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[jax.Array, jax.Array]:
    """A product is linear in each operand. A quantised weight comes without a tangent."""
    terms = [
        _grouped.bind(*primals[:n], tangent, *primals[n + 1 :], **params)
        for n, tangent in enumerate(tangents)
        if not isinstance(tangent, ad.Zero)
    ]
    return _grouped.bind(*primals, **params), functools.reduce(jnp.add, terms)


def _transpose(ct: Any, starts: Any, ends: Any, a: Any, *leaves: Any, form: str, tree: Any, dtype: Any) -> list[Any]:
    ct, groups, results = ad.instantiate_zeros(ct), Groups(starts, ends), [None] * (3 + len(leaves))
    if ad.is_undefined_primal(a):
        b = jax.tree.unflatten(tree, leaves)
        other = {"forward": ("transposed", ct, b), "transposed": ("forward", ct, b), "outer": ("forward", b, ct)}
        results[2] = _bind(*other[form], groups, a.aval.dtype)  # type: ignore[call-overload]
    else:
        other = {"forward": ("outer", ct, a), "transposed": ("outer", a, ct), "outer": ("transposed", a, ct)}
        results[3] = _bind(*other[form], groups, leaves[0].aval.dtype)  # type: ignore[call-overload]
    return results


def _batch(args: Sequence[Any], axes: Sequence[int | None], **params: Any) -> tuple[jax.Array, int]:
    """One example after another, so that a shared stack of experts is not copied."""
    mapped = {n: jnp.moveaxis(args[n], axis, 0) for n, axis in enumerate(axes) if axis is not None}
    return lax.map(lambda own: _grouped.bind(*(own.get(n, x) for n, x in enumerate(args)), **params), mapped), 0


_grouped.def_impl(jax.jit(_run, static_argnames=("form", "tree", "dtype")))
_grouped.def_abstract_eval(_result_type)
mlir.register_lowering(_grouped, mlir.lower_fun(_run, multiple_results=False))
ad.primitive_jvps[_grouped] = _jvp
ad.primitive_transposes[_grouped] = _transpose
batching.primitive_batchers[_grouped] = _batch
