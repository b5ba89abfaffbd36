"""`paged_attention`: its options, its forms and its gradients."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxkern._common import checks, dispatch, promotion
from jaxkern._paged import call, xla
from jaxkern._paged.batch import FAR, Options
from jaxkern._paged.cache import PagedKVCache
from jaxkern._paged.call import Inputs
from jaxkern._paged.config import PagedAttentionConfig, Tuning
from jaxkern._paged.mosaic import launch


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
    inputs = Inputs.checked(q, cache, page_table, kv_lens, cu_q_lens, q_offsets, sinks)
    inputs, options = inputs.scaled(inputs.causal(max_q_len), scale)
    options = dataclasses.replace(
        options,
        causal=checks.flag("causal", causal),
        window=None if window is None else min(checks.integer("window", window), FAR),
        soft_cap=None if soft_cap is None else checks.number("soft_cap", soft_cap, positive=True),
    )
    return_lse = checks.flag("return_lse", return_lse)
    config = PagedAttentionConfig() if config is None else checks.instance("config", config, PagedAttentionConfig)
    choice = call.choose("paged_attention", implementation, inputs)
    out, lse = _run(inputs, choice=choice, options=options, tuning=Tuning.of(config))
    return (out, lse) if return_lse else out


@functools.partial(jax.jit, static_argnames=("choice", "options", "tuning"))
def _run(inputs: Inputs, *, choice: dispatch.Choice, options: Options, tuning: Tuning) -> call.Results:
    return call.run(
        choice,
        inputs,
        portable=lambda x: xla.attend(x.batch(options), options),
        forward=lambda x: call.kernels(choice)(x.batch(options), options, tuning),
        backward=_backward_obstacle(choice, inputs.q.shape[-1]) or functools.partial(_backward, options, tuning),
    )


def _backward_obstacle(choice: dispatch.Choice, head_size: int) -> str | None:
    if choice.implementation == "triton":
        return "it has no Triton kernel"
    if head_size not in launch.BACKWARD_HEAD_SIZES:
        return f"the head size is {head_size}, and the backward kernels take up to {max(launch.BACKWARD_HEAD_SIZES)}"
    return None


def _backward(
    options: Options, tuning: Tuning, inputs: Inputs, out: jax.Array, lse: jax.Array, d_out: jax.Array, d_lse: jax.Array
) -> tuple:
    # A logit's gradient is its weight times (d_out·v − delta). The cotangent of an output that is 0 may be NaN.
    delta = jnp.sum(jnp.where(out == 0, 0, out.astype(jnp.float32) * d_out), axis=-1) - d_lse
    dq, d_cache = launch.gradients(inputs._replace(sinks=None).batch(options), options, tuning, d_out, lse, delta)
    d_sinks = None
    if inputs.sinks is not None:
        d_sinks = -jnp.sum(jnp.where(lse == -jnp.inf, 0, jnp.exp(inputs.sinks[:, None] - lse) * delta), axis=1)
    return dq.reshape(inputs.q.shape), d_cache, d_sinks
