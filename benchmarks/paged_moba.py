"""MoBA from a paged cache: decode over a range of contexts, beside dense paged decode; and a chunk of a prefill."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp

import jaxkern
from benchmarks import paged
from benchmarks.case import Case, Table
from benchmarks.paged import Shape
from jaxkern._common.accuracy import limit

PAGE, BLOCK_SIZE, TOP_K = 64, 128, 7
DECODE = [Shape(8, 1, keys, 32, 8, 128) for keys in (2048, 8192, 32768, 131072)]
PREFILL = Shape(1, 4096, 131072, 32, 8, 128)

_TABLE = Table(
    "MoBA from a paged cache",
    f"{TOP_K} blocks of {BLOCK_SIZE}, from shuffled pages of {PAGE} with `key_means`. Routing is included. "
    "MoBA's bytes are those of the means and of each query head's blocks, as if no two heads shared one.",
)


def _empty(shape: Shape, format: str) -> jaxkern.PagedKVCache:
    sizes = shape.batch * shape.kv_len // PAGE, PAGE, shape.kv_heads, shape.dim
    return jaxkern.PagedKVCache.create(*sizes, k_format=format, key_means=True)


def _inputs(shape: Shape, format: str) -> tuple:
    q, floats, *indices = paged.inputs(shape, PAGE)
    slots = jnp.arange(floats.num_pages * PAGE).reshape(-1, PAGE)
    return q, jaxkern.append_kv(_empty(shape, format), floats.k_pages, floats.v_pages, slots), *indices


def _expected(q: jax.Array, cache: jaxkern.PagedKVCache, table: jax.Array, _: jax.Array) -> jax.Array:
    """For the last queries of the last sequence, by masking all their scores, a head at a time."""
    k, v = (x.astype(jnp.float32) for x in jaxkern.gather_kv(cache, table[-1]))
    queries, group = q[-1, -paged.CHECKED :].astype(jnp.float32), q.shape[2] // k.shape[1]
    key, block = jnp.arange(len(k)), jnp.arange(len(k) // BLOCK_SIZE)
    position = key[-len(queries) :, None]

    def of_head(head: jax.Array) -> jax.Array:
        q, keys, own = queries[:, head], k[:, head // group], position // BLOCK_SIZE
        gates = q @ keys.reshape(len(block), BLOCK_SIZE, -1).mean(1).T
        picks = jax.lax.top_k(jnp.where(block < own, gates, -jnp.inf), TOP_K)[1]
        seen = (key <= position) & ((block == own) | (block == picks[..., None]).any(1)).repeat(BLOCK_SIZE, 1)
        return jax.nn.softmax(jnp.where(seen, q @ keys.T * k.shape[2] ** -0.5, -jnp.inf)) @ v[:, head // group]

    return jax.lax.map(of_head, jnp.arange(q.shape[2])).swapaxes(0, 1)


def _moba(kind: str, shape: Shape, format: str = "bf16") -> Case:
    cache = jax.eval_shape(lambda: _empty(shape, format))
    means = cache.key_means.size * cache.key_means.dtype.itemsize
    picked = (cache.nbytes - means) * (shape.q_heads // shape.kv_heads) * (TOP_K + 1) * BLOCK_SIZE // shape.kv_len
    return Case(
        f"paged_moba/{kind}/{shape}/{format}",
        _TABLE,
        f"{shape.label}, {format}",
        functools.partial(_inputs, shape, format),
        functools.partial(jaxkern.paged_moba_attention, block_size=BLOCK_SIZE, top_k=TOP_K),
        _expected,
        limit(jnp.bfloat16),
        select=paged.select,
        bytes=means + picked if kind == "decode" else None,
    )


def _dense(shape: Shape) -> Case:
    return Case(
        f"paged_moba/dense/{shape}/bf16",
        _TABLE,
        f"{shape.label}, bf16, by `paged_attention`",
        functools.partial(paged.inputs, shape, PAGE),
        jaxkern.paged_attention,
        paged.expected,
        limit(jnp.bfloat16),
        select=paged.select,
        bytes=4 * shape.batch * shape.kv_len * shape.kv_heads * shape.dim,
    )


def cases() -> Iterator[Case]:
    yield from (_dense(shape) for shape in DECODE)
    if hasattr(jaxkern, "paged_moba_attention"):  # An earlier release may be on the path.
        yield from (_moba("decode", shape) for shape in DECODE)
        yield _moba("decode", DECODE[-1], "turbo4")
        yield _moba("prefill", PREFILL)
