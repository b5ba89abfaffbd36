"""What the operations that attend over a paged cache share: their arguments, checks, layout and choice of form."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._common import checks, dispatch, transforms, triton_support
from jaxkern._common.floats import wide_dtype
from jaxkern._common.layout import Layout
from jaxkern._flash.scale import checked_scale, scale_input, split_scale
from jaxkern._paged.batch import FAR, Batch, Options
from jaxkern._paged.cache import PAGES, PagedKVCache, check_cache
from jaxkern._paged.config import Tuning
from jaxkern._paged.mosaic import launch
from jaxkern._paged.packed import is_packed

PAGED_ATTENTION_RESIDUALS = "paged_attention_residuals"

# Each batch row is a ragged batch of its own; a padded row is one with a single sequence.
TOKENS = "B . h ."
INPUTS = {
    "q": TOKENS,
    "cache": PAGES,
    "sinks": "B h",
    "page_table": "B . .",
    "kv_lens": "B .",
    "cu_q_lens": "B .",
    "q_offsets": "B .",
    "scale": "B",
    "blocks": TOKENS,
}
_RESULTS = TOKENS, "B . h"
_LAYOUT = Layout(INPUTS, outputs=_RESULTS, residuals=_RESULTS, differentiable=("q", "cache", "sinks"))

type Results = tuple[jax.Array, jax.Array]  # `(out, lse)`.


class Inputs(NamedTuple):
    """The arrays of one call."""

    q: jax.Array
    cache: PagedKVCache
    sinks: jax.Array | None
    table: jax.Array
    kv_lens: jax.Array
    cu_q_lens: jax.Array | None
    q_offsets: jax.Array | None
    scale: jax.Array | None = None  # The size of a traced one.
    blocks: Any = None  # MoBA's selection.

    @staticmethod
    def checked(
        q: Any, cache: Any, page_table: Any, kv_lens: Any, cu_q_lens: Any, q_offsets: Any = None, sinks: Any = None
    ) -> "Inputs":
        shapes, ragged = checks.Shapes(), cu_q_lens is not None
        cache = check_cache(shapes, cache)
        q = shapes.floats("q", q, "*B N Hq D" if ragged else "*B T Hq D")
        per_sequence = "*B S" if ragged else "*B"
        table = shapes.indices("page_table", page_table, f"{per_sequence} pages")
        lengths = shapes.indices("kv_lens", kv_lens, per_sequence)
        bounds = shapes.indices("cu_q_lens", cu_q_lens, f"*B {shapes['S'] + 1}") if ragged else None
        offsets = None if q_offsets is None else shapes.indices("q_offsets", q_offsets, per_sequence)
        sinks = None if sinks is None else shapes.floats("sinks", sinks, "Hq")
        if shapes["Hq"] % cache.num_kv_heads:
            raise ValueError(f"q has {shapes['Hq']} heads; it should have a multiple of the cache's {shapes['Hkv']}")
        if shapes["pages"] * cache.page_size > FAR:
            raise ValueError(f"page_table has shape {table.shape}; a row should hold at most {FAR} keys")
        return Inputs(q, cache, sinks, table, lengths, bounds, offsets)

    def causal(self, max_q_len: Any) -> Options:
        """The options of plain causal attention with a scale of 1."""
        tokens, ragged = self.q.shape[-3], self.cu_q_lens is not None
        longest = tokens if max_q_len is None else min(checks.integer("max_q_len", max_q_len), tokens)
        if longest < tokens and not ragged:
            raise ValueError(f"max_q_len is {max_q_len}; without cu_q_lens it should be at least T = {tokens}")
        return Options(causal=True, window=None, scale=1.0, soft_cap=None, max_q_len=longest, ragged=ragged)

    def scaled(self, options: Options, scale: Any) -> tuple["Inputs", Options]:
        """The scale's sign goes into `q`, and its size into the options, or if it is traced, into the inputs."""
        q, size = split_scale(self.q, checked_scale(self.q, scale))
        static = dataclasses.replace(options, scale=size) if isinstance(size, float) else options
        return self._replace(q=q, scale=scale_input(size)), static

    @property
    def is_empty(self) -> bool:
        return not (self.q.size and self.kv_lens.size)

    def by_rows(self) -> "Inputs":
        """As `INPUTS` describes them."""
        q, cache, sinks, table, kv_lens, cu_q_lens, q_offsets, scale, blocks = self
        if cu_q_lens is None:
            table, kv_lens = table[..., None, :], kv_lens[..., None]
            q_offsets = None if q_offsets is None else q_offsets[..., None]
        if not table.size:
            table = jnp.full_like(kv_lens, -1)[..., None]
        if sinks is not None:
            sinks = jnp.broadcast_to(sinks.astype(wide_dtype(q.dtype)), (*q.shape[:-3], len(sinks)))
        scale = None if scale is None else jnp.broadcast_to(scale, q.shape[:-3])
        return Inputs(q, cache, sinks, table, kv_lens, cu_q_lens, q_offsets, scale, blocks)

    def batch(self, options: Options) -> Batch:
        """In a form, which sees one batch axis."""
        return Batch.of(options, *self[:-1])


def choose(operation: str, implementation: dispatch.Implementation | None, inputs: Inputs) -> dispatch.Choice:
    q, cache = inputs.q, inputs.cache
    dtype, mixed, packed = dispatch.needs_16_bits("q", q), None, None
    formats = f"the cache is {cache.k_format}/{cache.v_format}"
    if any(not is_packed(x) and x.dtype != q.dtype for x in (cache.k_pages, cache.v_pages)):
        mixed = f"q is {q.dtype} and {formats}, and the kernels need them to agree"
    if cache.quantized:
        packed = f"{formats}, and the Triton kernels take float caches"
    mosaic, triton = launch.obstacle(cache), packed or triton_support.too_wide(cache.head_dim)
    return dispatch.choose(operation, implementation, dtype or mosaic or mixed, triton=[dtype or triton or mixed])


def kernels(choice: dispatch.Choice) -> Callable[[Batch, Options, Tuning], Results]:
    """The forward pass of the chosen kernels."""
    if choice.implementation == "triton":
        from jaxkern._paged.triton import attend

        return attend
    return launch.attend


def run(
    choice: dispatch.Choice,
    inputs: Inputs,
    *,
    portable: Callable[[Inputs], Results],
    forward: Callable[[Inputs], Results],
    backward: Callable[..., tuple] | str,
) -> Results:
    """`(out, lse)` by the chosen form. The forms see one batch axis, and may return their tokens end to end.

    `backward(inputs, out, lse, d_out, d_lse)` gives the gradients of `q`, the cache and the sinks. Or `backward` is
    the reason why no kernel does, and those of `portable` stand in.
    """
    if inputs.is_empty:
        q = inputs.q
        return jnp.zeros_like(q), jnp.full_like(q[..., 0], -jnp.inf, wide_dtype(q.dtype))

    def shaped(form: Callable[[Inputs], Results], q: jax.Array, *rest: Any) -> Results:
        out, lse = form(Inputs(q, *rest))
        return out.reshape(q.shape), lse.reshape(q.shape[:-1])

    def kernel_backward(*args: Any) -> tuple:
        given, (out, lse, d_out, d_lse) = args[: len(inputs)], args[len(inputs) :]
        if not isinstance(backward, str):
            return backward(Inputs(*given), out, lse, d_out, d_lse)
        dispatch.falls_back(choice.operation, "backward pass", backward)
        return jax.vjp(lambda *floats: shaped(portable, *floats, *given[3:]), *given[:3])[1]((d_out, d_lse))

    kernel_forward = transforms.keeping_outputs(functools.partial(shaped, forward))
    cache = PagedKVCache(inputs.cache.k_pages, inputs.cache.v_pages)  # Without any means.
    return dispatch.run(
        choice,
        functools.partial(
            transforms.kernel_with_vjp, kernel_forward, kernel_backward, _LAYOUT, name=PAGED_ATTENTION_RESIDUALS
        ),
        functools.partial(transforms.portable, functools.partial(shaped, portable), _LAYOUT),
        *inputs._replace(cache=lax.stop_gradient(cache) if cache.quantized else cache).by_rows(),
    )
