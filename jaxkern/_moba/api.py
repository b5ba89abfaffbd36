"""`moba_select`, `moba_attention` and `moba_weights`: their checks and their choice of implementation."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike

from jaxkern._attention import api as attention
from jaxkern._attention import forms, heads
from jaxkern._attention.forms import Inputs
from jaxkern._common import checks, dispatch, promotion, transforms
from jaxkern._common.floats import wide_dtype
from jaxkern._common.layout import Layout
from jaxkern._flash.key_tile import Queries
from jaxkern._flash.scale import Scale
from jaxkern._moba import launch, xla
from jaxkern._moba.blocks import Blocks, most_earlier
from jaxkern._moba.config import MobaConfig

MOBA_BLOCKS = "moba_blocks"

_LAYOUT = Layout(forms.INPUTS, outputs=(forms.TOKENS,))


@promotion.standard
def moba_select(
    q: ArrayLike,
    k: ArrayLike,
    *,
    block_size: int,
    top_k: int | None,
    segment_ids: ArrayLike | None = None,
    kv_lens: ArrayLike | None = None,
    implementation: dispatch.Implementation | None = None,
) -> jax.Array:
    """For each query and query head, the `top_k` earlier blocks with the largest `q · mean(block's keys)`.

    Ties go to the lower index. The arguments are those of `moba_attention`.

    Returns:
        int32 `[B, Tq, Hq, top_k]`, in any order, with −1 where there are fewer. Blocks count from the first token of
        the query's document. A `top_k` of `None` or ≤ 0 gives all earlier blocks, in `(T − 1) // block_size` places.

    Examples:
        >>> q, k = jnp.ones((6, 1, 1)), jnp.array([1.0, 1.0, 5.0, 5.0, 3.0, 3.0]).reshape(6, 1, 1)
        >>> print(jaxkern.moba_select(q, k, block_size=2, top_k=1).ravel())
        [-1 -1  0  0  1  1]
    """
    inputs = Inputs.checked(checks.Shapes(), q, k, segment_ids, kv_lens)
    size, top_k, slots = _options(inputs, block_size, top_k)
    top_k = top_k or slots
    if top_k < slots:
        choice = forms.choose("moba_select", implementation, inputs, launch.obstacle(size, top_k))
    else:  # Every block is picked, and no kernel runs.
        choice = dispatch.choose("moba_select", implementation, triton=())
        if choice.implementation != "xla":
            dispatch.in_xla("moba_select", "routing", "top_k covers every earlier block, so there is nothing to rank")
    return _select(inputs, choice=choice, size=size, top_k=top_k)


@promotion.standard
def moba_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    block_size: int,
    top_k: int | None,
    scale: float | jax.Array | None = None,
    segment_ids: ArrayLike | None = None,
    kv_lens: ArrayLike | None = None,
    blocks: ArrayLike | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    implementation: dispatch.Implementation | None = None,
    config: MobaConfig | None = None,
) -> Any:
    """Each query attends causally within its own block, and to the earlier blocks that `moba_select` picks for it.

    Differentiable in `q`, `k`, `v` and a traced `scale`, with the selection held fixed. Query head `h` reads KV head
    `h // (Hq / Hkv)`.

    Args:
        q: `[B, Tq, Hq, D]`, with `Tq ≤ T`: the last tokens, or those that end at `kv_lens`.
        k: `[B, T, Hkv, D]`, cast to `q`'s dtype.
        v: like `k`.
        block_size: keys in a block.
        top_k: earlier blocks for each query, not counting its own. `None` or ≤ 0 is dense causal attention.
        scale: multiplies `q·k` in the softmax, but not in the routing; `D**-0.5` by default.
        segment_ids: `[B, T]`. A document is a run of equal ids, and a negative id is padding.
        kv_lens: `[B]`, how many keys are real; clipped to `[0, T]`.
        blocks: `[B, Tq, Hq, top_k]`, a selection to use instead. What is not an earlier block is ignored, and repeats
            count once. With a `top_k` of `None` or ≤ 0, its last axis may have any size.
        deterministic: give gradients with the same bits on every run. The XLA form then masks dense attention, so its
            time is quadratic in the length.
        return_lse: also return the log of each softmax's denominator.
        implementation: `"mosaic"`, `"triton"`, `"xla"`, or `None` for the fastest that applies.
        config: overrides the kernels' heuristics.

    Returns:
        `out`, like `q`; or `(out, lse)`, with a float32 `lse` `[B, Tq, Hq]`. Padding gives 0 and −inf.
    """
    shapes = checks.Shapes()
    inputs = Inputs.checked(shapes, q, k, segment_ids, kv_lens)
    size, top_k, slots = _options(inputs, block_size, top_k)
    inputs = inputs._replace(v=shapes.floats("v", v, "*B T Hkv D"), blocks=_given(shapes, blocks, top_k))
    scaled, static_scale = inputs.with_scale(scale)
    options = attention.Options(static_scale, checks.flag("deterministic", deterministic))
    return_lse = checks.flag("return_lse", return_lse)
    config = MobaConfig() if config is None else checks.instance("config", config, MobaConfig)

    count = (top_k or slots) if blocks is None else inputs.blocks.shape[-1]
    is_dense = not slots or (blocks is None and count >= slots)
    obstacle = None if is_dense else launch.obstacle(size, count)
    choice = forms.choose("moba_attention", implementation, inputs, obstacle, dense=is_dense)
    if is_dense:
        out, lse = attention.dense(scaled._replace(blocks=None), choice=choice, options=options)
    else:
        picks = _picks(inputs, choice=choice, size=size, top_k=count)
        out, lse = _attend(scaled._replace(blocks=picks), choice=choice, size=size, options=options, config=config)
    return (out, lse) if return_lse else out


@promotion.standard
def moba_weights(
    q: ArrayLike,
    k: ArrayLike,
    *,
    block_size: int,
    top_k: int | None,
    scale: float | jax.Array | None = None,
    segment_ids: ArrayLike | None = None,
    kv_lens: ArrayLike | None = None,
    blocks: ArrayLike | None = None,
) -> jax.Array:
    """The probabilities of `moba_attention`, for inspection: float32 `[B, Tq, Hq, T]`, so quadratic in memory."""
    shapes = checks.Shapes()
    inputs = Inputs.checked(shapes, q, k, segment_ids, kv_lens)
    size, top_k, _ = _options(inputs, block_size, top_k)
    scaled, static_scale = inputs.with_scale(scale)
    picks = _given(shapes, blocks, top_k)
    if picks is None and top_k:
        choice = dispatch.choose("moba_weights", "xla", why="it has no kernel")
        picks = _select(inputs, choice=choice, size=size, top_k=top_k)
    return _weights(scaled._replace(blocks=picks), size=size, scale=static_scale)


def _options(inputs: Inputs, block_size: Any, top_k: Any) -> tuple[int, int, int]:
    """The block size; `top_k`, with 0 for dense; and the most earlier blocks that a query can have."""
    size = checks.integer("block_size", block_size)
    top_k = 0 if top_k is None else max(checks.integer("top_k", top_k, -math.inf), 0)
    keys = inputs.k.shape[-3]
    return min(size, max(keys, 1)), top_k, most_earlier(keys, size)


def _given(shapes: checks.Shapes, blocks: Any, top_k: int) -> jax.Array | None:
    return None if blocks is None else shapes.indices("blocks", blocks, f"*B Tq Hq {top_k or 'n'}")


def _portable(f: Callable[[Inputs], jax.Array]) -> Callable[..., tuple]:
    return forms.portable_form(lambda x: (f(x),), _LAYOUT)


def _blocks(inputs: Inputs, size: int) -> Blocks:
    return Blocks(inputs.spans(), size, packed=inputs.segment_ids is not None)


@functools.partial(jax.jit, static_argnames=("choice", "size", "top_k"))
def _select(inputs: Inputs, *, choice: dispatch.Choice, size: int, top_k: int) -> jax.Array:
    q, k = lax.stop_gradient((inputs.q, inputs.k.astype(inputs.q.dtype)))
    inputs = inputs._replace(q=q, k=k, v=None)

    def everything(x: Inputs) -> jax.Array:
        low, high = _blocks(x, size).earlier()
        block = lax.broadcasted_iota(jnp.int32, (*x.q.shape[:-1], top_k), 3)
        return jnp.where(block < (high - low)[..., None, None], block, -1)

    @forms.kernel_settings()
    def kernel(*args: Any) -> tuple:
        x = Inputs(*args)
        blocks, (dim, _) = _blocks(x, size), heads.fitted(choice, q.shape[-1], q.shape[-1], dense=False)
        queries, means = heads.pad(x.q, dim), heads.pad(blocks.means(x.k), dim)
        return (launch.kernels(choice).route(queries, means, blocks.earlier(), top_k),)

    if not q.size:
        return jnp.zeros((*q.shape[:-1], top_k), jnp.int32)
    if top_k >= most_earlier(k.shape[-3], size):
        return _portable(everything)(*inputs)[0]
    routing = functools.partial(transforms.kernel, kernel, _LAYOUT, name="moba_select")
    return dispatch.run(choice, routing, _portable(lambda x: xla.route(x.q, x.k, _blocks(x, size), top_k)), *inputs)[0]


@functools.partial(jax.jit, static_argnames=("choice", "size", "top_k"))
def _picks(inputs: Inputs, *, choice: dispatch.Choice, size: int, top_k: int) -> jax.Array:
    """Distinct earlier blocks or −1, in at least one place."""
    if inputs.blocks is None:
        return checkpoint_name(_select(inputs, choice=choice, size=size, top_k=top_k), MOBA_BLOCKS)
    if not inputs.blocks.size:
        return jnp.full_like(inputs.q[..., :1], -1, jnp.int32)
    return _portable(lambda x: _blocks(x, size).sanitize(x.blocks))(*inputs)[0]


@functools.partial(jax.jit, static_argnames=("choice", "size", "options", "config"))
def _attend(
    inputs: Inputs, *, choice: dispatch.Choice, size: int, options: attention.Options, config: MobaConfig
) -> tuple:
    def portable(x: Inputs, scale: Scale) -> tuple:
        form = xla.attend_by_mask if options.deterministic else xla.attend
        return form(x.q, x.k, x.v, x.blocks, _blocks(x, size), scale)

    def forward(x: Inputs, scale: Scale) -> tuple:
        return launch.attend(choice, x.q, x.k, x.v, x.blocks, _blocks(x, size), scale, config)

    def backward(x: Inputs, scale: Scale, queries: Queries) -> tuple:
        blocks = _blocks(x, size)
        return *launch.gradients(
            choice, queries, x.k, x.v, x.blocks, blocks, scale, config, options.deterministic
        ), None

    return forms.run(choice, inputs, options.scale, portable=portable, forward=forward, backward=backward)


@functools.partial(jax.jit, static_argnames=("size", "scale"))
def _weights(inputs: Inputs, *, size: int, scale: float | None) -> jax.Array:
    q, k = inputs.q, inputs.k
    if not q.size:
        return jnp.zeros((*q.shape[:-1], k.shape[-3]), wide_dtype(q.dtype))
    form = lambda x: xla.weights(x.q, x.k.astype(q.dtype), x.blocks, _blocks(x, size), x.scale_or(scale))
    return _portable(form)(*inputs.batched())[0]
