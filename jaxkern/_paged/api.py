"""`paged_attention`: its checks, its choice of implementation and its gradients."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxkern._common import checks, device, dispatch, promotion, transforms, triton_support
from jaxkern._common.layout import Layout
from jaxkern._flash.scale import fold_scale
from jaxkern._paged import xla
from jaxkern._paged.batch import FAR, Batch, Options
from jaxkern._paged.cache import PAGES, PagedKVCache, check_cache
from jaxkern._paged.config import PagedAttentionConfig, Tuning
from jaxkern._paged.mosaic import launch
from jaxkern._paged.packed import is_packed

PAGED_ATTENTION_RESIDUALS = "paged_attention_residuals"

# Each batch row is a ragged batch of its own; a padded row is one with a single sequence.
_RESULTS = "B . h .", "B . h"
_LAYOUT = Layout(
    inputs={
        "q": "B . h .",
        "cache": PAGES,
        "sinks": "B h",
        "page_table": "B . .",
        "kv_lens": "B .",
        "cu_q_lens": "B .",
        "q_offsets": "B .",
    },
    outputs=_RESULTS,
    residuals=_RESULTS,
    differentiable=("q", "cache", "sinks"),
)


@promotion.standard
def paged_attention(
    q: ArrayLike,
    cache: PagedKVCache,
    page_table: ArrayLike,
    kv_lens: ArrayLike,
    *,
    cu_q_lens: ArrayLike | None = None,
    q_offsets: ArrayLike | None = None,
    causal: bool = True,
    window: int | None = None,
    scale: float | jax.Array | None = None,
    soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    max_q_len: int | None = None,
    return_lse: bool = False,
    implementation: dispatch.Implementation | None = None,
    config: PagedAttentionConfig | None = None,
) -> Any:
    """Attention over a paged cache, for prefill, decode or a mix. Differentiable in `q`, `sinks` and float pages.

    Query `i` of a sequence sits at position `p = q_offset + i`. It sees key `j` when `j < kv_len`, `j ≤ p` if
    `causal`, `p − j < window` if there is one, and `j`'s page is in the pool. Query head `h` reads KV head
    `h // (Hq / Hkv)`.

    Args:
        q: `[B, T, Hq, D]`; or `[N, Hq, D]` with `cu_q_lens`.
        cache: holds the keys and values, those of the queries' own tokens included.
        page_table: `[B, pages]`, each sequence's pages in order.
        kv_lens: `[B]`, clipped to what the table can hold.
        cu_q_lens: `[B + 1]`. Sequence `i` has the queries `cu_q_lens[i]:cu_q_lens[i + 1]`.
        q_offsets: `[B]`. By default the queries are the last tokens: `kv_len − q_len`.
        causal: whether later keys are hidden.
        window: how far back a query sees, counting its own position.
        scale: multiplies `q·k`; `D**-0.5` by default.
        soft_cap: maps a scaled logit `x` to `soft_cap · tanh(x / soft_cap)`.
        sinks: `[Hq]`, one more logit for each head, which has no value.
        max_q_len: a static bound on a ragged batch's query lengths. A small one saves a kernel launch.
        return_lse: also return the log of each softmax's denominator, sink included.
        implementation: `"mosaic"`, `"triton"`, `"xla"`, or `None` for the fastest that applies.
        config: overrides the kernels' heuristics.

    Returns:
        `out`, like `q`; or `(out, lse)`, with a float32 `lse` shaped like `q` without `D`. A row that sees nothing,
        or belongs to no sequence, gives 0 and −inf.

    Examples:
        One query attends to three cached tokens, which lie in pages 3 and 1:

        >>> cache = jaxkern.PagedKVCache.create(num_pages=4, page_size=2, num_kv_heads=1, head_dim=1, k_format="fp32")
        >>> page_table = jnp.array([[3, 1]])
        >>> k, v = jnp.zeros((3, 1, 1)), jnp.array([2.0, 4.0, 6.0]).reshape(3, 1, 1)
        >>> cache = jaxkern.append_kv(cache, k, v, jaxkern.kv_slots(cache, page_table, 0, jnp.arange(3)))
        >>> print(jaxkern.paged_attention(jnp.ones((1, 1, 1, 1)), cache, page_table, jnp.array([3])).ravel())
        [4.]
    """
    shapes, ragged = checks.Shapes(), cu_q_lens is not None
    cache = check_cache(shapes, cache)
    q = shapes.floats("q", q, "*B N Hq D" if ragged else "*B T Hq D")
    per_sequence = "*B S" if ragged else "*B"
    table = shapes.indices("page_table", page_table, f"{per_sequence} pages")
    lengths = shapes.indices("kv_lens", kv_lens, per_sequence)
    bounds = shapes.indices("cu_q_lens", cu_q_lens, f"*B {shapes['S'] + 1}") if ragged else None
    offsets = None if q_offsets is None else shapes.indices("q_offsets", q_offsets, per_sequence)
    sinks = None if sinks is None else shapes.floats("sinks", sinks, "Hq")
    tokens, q_heads, _ = q.shape[-3:]
    if q_heads % cache.num_kv_heads:
        raise ValueError(f"q has {q_heads} heads; it should have a multiple of the cache's {cache.num_kv_heads}")
    if shapes["pages"] * cache.page_size > FAR:
        raise ValueError(f"page_table has shape {table.shape}; a row should hold at most {FAR} keys")
    longest = tokens if max_q_len is None else min(checks.integer("max_q_len", max_q_len), tokens)
    if longest < tokens and not ragged:
        raise ValueError(f"max_q_len is {max_q_len}; without cu_q_lens it should be at least T = {tokens}")

    q, scale = fold_scale(q, scale)
    options = Options(
        causal=checks.flag("causal", causal),
        window=None if window is None else min(checks.integer("window", window), FAR),
        scale=scale,
        soft_cap=None if soft_cap is None else checks.number("soft_cap", soft_cap, positive=True),
        max_q_len=longest,
        ragged=ragged,
    )
    return_lse = checks.flag("return_lse", return_lse)
    config = PagedAttentionConfig() if config is None else checks.instance("config", config, PagedAttentionConfig)
    choice = _choose(implementation, q, cache)
    tuning = Tuning(config.tile_keys, config.blocks or device.sm_count(), config.min_split_keys, config.scratch_bytes)
    out, lse = _run(q, cache, sinks, table, lengths, bounds, offsets, choice=choice, options=options, tuning=tuning)
    return (out, lse) if return_lse else out


def _choose(implementation: dispatch.Implementation | None, q: jax.Array, cache: PagedKVCache) -> dispatch.Choice:
    dtype, mixed, packed = dispatch.needs_16_bits("q", q), None, None
    formats = f"the cache is {cache.k_format}/{cache.v_format}"
    if any(not is_packed(x) and x.dtype != q.dtype for x in (cache.k_pages, cache.v_pages)):
        mixed = f"q is {q.dtype} and {formats}, and the kernels need them to agree"
    if cache.quantized:
        packed = f"{formats}, and the Triton kernels take float caches"
    mosaic, triton = launch.obstacle(cache), packed or triton_support.too_wide(cache.head_dim)
    return dispatch.choose(
        "paged_attention", implementation, dtype or mosaic or mixed, triton=[dtype or triton or mixed]
    )


@functools.partial(jax.jit, static_argnames=("choice", "options", "tuning"))
def _run(
    q: jax.Array,
    cache: PagedKVCache,
    sinks: jax.Array | None,
    table: jax.Array,
    kv_lens: jax.Array,
    cu_q_lens: jax.Array | None,
    q_offsets: jax.Array | None,
    *,
    choice: dispatch.Choice,
    options: Options,
    tuning: Tuning,
) -> tuple[jax.Array, jax.Array]:
    if not options.ragged:
        table, kv_lens = table[..., None, :], kv_lens[..., None]
        q_offsets = None if q_offsets is None else q_offsets[..., None]
    wide = jnp.promote_types(q.dtype, jnp.float32)
    if not (q.size and kv_lens.size):
        return jnp.zeros_like(q), jnp.full_like(q[..., 0], -jnp.inf, wide)
    if not table.size:
        table = jnp.full_like(kv_lens, -1)[..., None]
    if sinks is not None:
        sinks = jnp.broadcast_to(sinks.astype(wide), (*q.shape[:-3], len(sinks)))

    def portable(*args: Any) -> tuple:
        return transforms.portable(functools.partial(_by_rows, xla.attend, options), _LAYOUT, *args)

    def forward(*args: Any, keep: bool) -> tuple:
        attend = launch.attend
        if choice.implementation == "triton":
            from jaxkern._paged.triton import attend
        results = _by_rows(functools.partial(attend, tuning=tuning), options, *args)
        return results * 2 if keep else results

    def backward(*args: Any) -> tuple:
        if dispatch.falls_back(choice.operation, "backward pass", _backward_obstacle(choice, q.shape[-1])):
            return _by_xla(options, *args)
        return _backward(options, tuning, *args)

    def kernels(*args: Any) -> tuple:
        return transforms.kernel_with_vjp(forward, backward, _LAYOUT, *args, name=PAGED_ATTENTION_RESIDUALS)

    if cache.quantized:
        cache = lax.stop_gradient(cache)
    return dispatch.run(choice, kernels, portable, q, cache, sinks, table, kv_lens, cu_q_lens, q_offsets)


def _by_rows(attend: Callable[[Batch, Options], tuple], options: Options, q: jax.Array, *rest: Any) -> tuple:
    out, lse = attend(Batch.of(options, q, *rest), options)
    return out.reshape(q.shape), lse.reshape(q.shape[:-1])


def _backward_obstacle(choice: dispatch.Choice, head_size: int) -> str | None:
    if choice.implementation == "triton":
        return "it has no Triton kernel"
    if head_size not in launch.BACKWARD_HEAD_SIZES:
        return f"the head size is {head_size}, and the backward kernels take up to {max(launch.BACKWARD_HEAD_SIZES)}"
    return None


def _by_xla(options: Options, q: jax.Array, cache: PagedKVCache, sinks: jax.Array | None, *rest: Any) -> tuple:
    """The backward pass where there is no kernel for it."""
    *indices, _, _, d_out, d_lse = rest
    attend = lambda *inputs: _by_rows(xla.attend, options, *inputs, *indices)
    return jax.vjp(attend, q, cache, sinks)[1]((d_out, d_lse))


def _backward(
    options: Options, tuning: Tuning, q: jax.Array, cache: PagedKVCache, sinks: jax.Array | None, *rest: Any
) -> tuple:
    *indices, out, lse, d_out, d_lse = rest
    # A logit's gradient is its weight times (d_out·v − delta). The cotangent of an output that is 0 may be NaN.
    delta = jnp.sum(jnp.where(out == 0, 0, out.astype(jnp.float32) * d_out), axis=-1) - d_lse
    batch = Batch.of(options, q, cache, None, *indices)
    dq, d_cache = launch.gradients(batch, options, tuning, d_out, lse, delta)
    d_sinks = None
    if sinks is not None:
        d_sinks = -jnp.sum(jnp.where(lse == -jnp.inf, 0, jnp.exp(sinks[:, None] - lse) * delta), axis=1)
    return dq.reshape(q.shape), d_cache, d_sinks
