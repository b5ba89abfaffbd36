"""Quantised caches: decode, drafts, prefill and `append_kv`."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern
from benchmarks import noise, paged
from benchmarks.case import Case, Table
from benchmarks.paged import DECODE, PREFILL, Shape
from jaxkern._common.accuracy import limit
from jaxkern._common.dispatch import Implementation

PAGE = 16
PAIRS = [(name, name) for name in ("fp8", "turbo8", "nvfp4", "turbo4", "turbo3", "turbo2")]
PAIRS += [("bf16", "turbo4")]
OTHER_DECODES = [DECODE[2], DECODE[0]._replace(q_len=4)]

_DECODE = Table(
    "Quantised caches: decode",
    "K/V formats, shuffled pages of 16. The bytes are the cache's, q's and out's. The tables of paged attention have "
    "bfloat16 caches.",
)
_PREFILL = Table("Quantised caches: prefill", "K/V formats, shuffled pages of 16. Unpacking is included.")
_APPEND = Table(
    "Quantised caches: append",
    "`append_kv` of 8 heads of 128 into a donated `turbo4` pool, by the kernel and by the XLA form.",
)


def _empty(shape: Shape, pair: tuple[str, str]) -> jaxkern.PagedKVCache:
    pages = shape.batch * shape.kv_len // PAGE
    return jaxkern.PagedKVCache.create(pages, PAGE, shape.kv_heads, shape.dim, k_format=pair[0], v_format=pair[1])


def _inputs(shape: Shape, pair: tuple[str, str]) -> tuple:
    q, floats, *indices = paged.inputs(shape, PAGE)
    slots = np.arange(floats.num_pages * PAGE).reshape(-1, PAGE)
    return q, jaxkern.append_kv(_empty(shape, pair), floats.k_pages, floats.v_pages, slots), *indices


def _append_inputs(shape: Shape, pair: tuple[str, str], tokens: int) -> tuple:
    k, v = noise.normal(0, 2, tokens, shape.kv_heads, shape.dim, dtype=jnp.bfloat16)
    slots = np.random.default_rng(0).permutation(shape.batch * shape.kv_len)[:tokens].astype(np.int32)
    return _empty(shape, pair), k, v, slots


def _append(
    cache: jaxkern.PagedKVCache, k: jax.Array, v: jax.Array, slots: jax.Array, implementation: Implementation = "xla"
) -> tuple:
    return (jaxkern.append_kv(cache, k, v, slots, implementation=implementation),)


def _appended(results: tuple) -> tuple:
    (cache,) = results
    return jaxkern.gather_kv(cache, jnp.arange(cache.num_pages))


def _appended_by_xla(cache: jaxkern.PagedKVCache, k: jax.Array, v: jax.Array, slots: jax.Array) -> tuple:
    return _appended(_append(cache, k, v, slots))


def _case(kind: str, table: Table, shape: Shape, pair: tuple[str, str]) -> Case:
    name, inputs = "_".join(pair), functools.partial(_inputs, shape, pair)
    moved = (
        jax.eval_shape(lambda: _empty(shape, pair)).nbytes + 4 * shape.batch * shape.q_len * shape.q_heads * shape.dim
    )
    return Case(
        f"kv_formats/{kind}/{shape}/{name}",
        table,
        f"{shape.label}, {'/'.join(pair)}",
        inputs,
        jaxkern.paged_attention,
        paged.expected,
        limit(jnp.bfloat16),
        select=paged.select,
        bytes=moved if kind == "decode" else None,
        flops=None if kind == "decode" else shape.flops,
    )


def cases() -> Iterator[Case]:
    yield from (_case("decode", _DECODE, DECODE[0], pair) for pair in PAIRS)
    yield from (_case("decode", _DECODE, shape, ("turbo4", "turbo4")) for shape in OTHER_DECODES)
    yield from (_case("prefill", _PREFILL, PREFILL[0], (name, name)) for name in ("fp8", "turbo4"))
    for tokens, calls, rounds in ((64, 32, 5), (4096, 8, 1)):
        yield Case(
            f"kv_formats/append/{tokens}/turbo4",
            _APPEND,
            f"{tokens} tokens",
            functools.partial(_append_inputs, DECODE[0]._replace(batch=8), ("turbo4", "turbo4"), tokens),
            functools.partial(_append, implementation="mosaic"),
            _appended_by_xla,
            limit(jnp.bfloat16),
            select=_appended,
            donate={0: 0},
            peers={"XLA": _append} if tokens > 64 else {},
            calls=calls,
            rounds=rounds,
        )
