"""`paged_moba_attention`: its checks and its choice of implementation."""

import functools
import math
from typing import Any

import jax
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike

from jaxkern._attention.forms import kernel_settings
from jaxkern._common import checks, dispatch, promotion, transforms
from jaxkern._common.layout import Layout
from jaxkern._moba.api import MOBA_BLOCKS
from jaxkern._moba.blocks import most_earlier
from jaxkern._moba.paged import parts, routing
from jaxkern._paged import call, pools, xla
from jaxkern._paged.api import paged_attention
from jaxkern._paged.batch import Batch, Options
from jaxkern._paged.cache import PagedKVCache
from jaxkern._paged.call import Inputs
from jaxkern._paged.config import PagedAttentionConfig, Tuning

_NAME = "paged_moba_attention"
_ROUTING = Layout(call.INPUTS, outputs=(call.TOKENS,))


@promotion.standard
def paged_moba_attention(
    q: ArrayLike,
    cache: PagedKVCache,
    page_table: ArrayLike,
    kv_lens: ArrayLike,
    *,
    block_size: int,
    top_k: int | None,
    cu_q_lens: ArrayLike | None = None,
    max_q_len: int | None = None,
    scale: float | jax.Array | None = None,
    return_lse: bool = False,
    implementation: dispatch.Implementation | None = None,
    config: PagedAttentionConfig | None = None,
) -> Any:
    """`moba_attention` over a paged cache, for prefill, decode or a mix. The queries are each sequence's last tokens.

    With a cache that has `key_means`, it reads only those and the pages of the picked blocks. Without them it gives the
    same result, but reads every key. Differentiable in `q` and float pages, with the selection held fixed.

    Args:
        q: `[B, T, Hq, D]`; or `[N, Hq, D]` with `cu_q_lens`.
        cache: holds the keys and values, those of the queries' own tokens included.
        page_table: `[B, pages]`, each sequence's pages in order. The keys of a page outside the pool are not seen, and
            count as zeros in their block's mean.
        kv_lens: `[B]`, clipped to what the table can hold.
        block_size: keys in a block; a multiple of the page size.
        top_k: earlier blocks for each query, not counting its own. `None` or ≤ 0 is `paged_attention`.
        cu_q_lens: `[B + 1]`. Sequence `i` has the queries `cu_q_lens[i]:cu_q_lens[i + 1]`.
        max_q_len: a static bound on a ragged batch's query lengths.
        scale: multiplies `q·k` in the softmax, but not in the routing; `D**-0.5` by default.
        return_lse: also return the log of each softmax's denominator.
        implementation: `"mosaic"`, `"triton"`, `"xla"`, or `None` for the fastest that applies.
        config: overrides the heuristics. Tokens take turns to fit its `scratch_bytes`, in the XLA form too.

    Returns:
        `out`, like `q`; or `(out, lse)`, with a float32 `lse` shaped like `q` without `D`. A row that sees nothing,
        or belongs to no sequence, gives 0 and −inf.

    Examples:
        The last of three tokens picks the second, and gives it and itself the same weight:

        >>> cache = jaxkern.PagedKVCache.create(3, 1, num_kv_heads=1, head_dim=1, k_format="fp32", key_means=True)
        >>> k, v = jnp.array([[0.0, 1.0, 1.0], [2.0, 4.0, 6.0]]).reshape(2, 3, 1, 1)
        >>> cache = jaxkern.append_kv(cache, k, v, jnp.arange(3))
        >>> q, page_table, kv_lens = jnp.ones((1, 1, 1, 1)), jnp.array([[0, 1, 2]]), jnp.array([3])
        >>> print(jaxkern.paged_moba_attention(q, cache, page_table, kv_lens, block_size=1, top_k=1).ravel())
        [5.]
    """
    inputs = Inputs.checked(q, cache, page_table, kv_lens, cu_q_lens)
    size, page_size = checks.integer("block_size", block_size), inputs.cache.page_size
    if size % page_size:
        raise ValueError(f"block_size is {size}; it should be a multiple of the cache's page size, {page_size}")
    top_k = 0 if top_k is None else checks.integer("top_k", top_k, -math.inf)
    if not 0 < top_k < most_earlier(inputs.table.shape[-1] * page_size, size):  # Every earlier block is picked.
        return paged_attention(
            q, cache, page_table, kv_lens, cu_q_lens=cu_q_lens, max_q_len=max_q_len, scale=scale,
            return_lse=return_lse, implementation=implementation, config=config,
        )  # fmt: skip

    scaled, options = inputs.scaled(inputs.causal(max_q_len), scale)
    return_lse = checks.flag("return_lse", return_lse)
    config = PagedAttentionConfig() if config is None else checks.instance("config", config, PagedAttentionConfig)
    choice, tuning = call.choose(_NAME, implementation, inputs), Tuning.of(config)
    by_kernel = choice.implementation != "xla" and _routes_by_kernel(choice, inputs.cache, top_k)
    if not inputs.is_empty:
        picks = _select(inputs, choice, options, size, top_k, tuning.scratch_bytes, by_kernel)
        scaled = scaled._replace(blocks=checkpoint_name(picks, MOBA_BLOCKS))
    out, lse = _attend(scaled, choice, options, size, tuning)
    return (out, lse) if return_lse else out


def _routes_by_kernel(choice: dispatch.Choice, cache: PagedKVCache, top_k: int) -> bool:
    """Also tells what the kernels leave to XLA."""
    dispatch.in_xla(_NAME, "page tables and merge")
    if cache.key_means is None:
        dispatch.falls_back(_NAME, "key means", "the cache was made without key_means=True, so every key is read")
    return not dispatch.falls_back(_NAME, "routing", routing.obstacle(choice, cache.head_dim, top_k))


@functools.partial(jax.jit, static_argnums=range(1, 7))
def _select(
    inputs: Inputs, choice: dispatch.Choice, options: Options, size: int, top_k: int, room: int, by_kernel: bool
) -> jax.Array:
    def form(rank: routing.Rank, *args: Any) -> tuple:
        x = Inputs(*args)
        picks = routing.route(rank, x.batch(options), x.cache.key_means, options, size, top_k, room)
        return (picks.reshape(*x.q.shape[:-1], top_k),)

    def kernel(*args: Any) -> tuple:
        with kernel_settings():
            return form(routing.kernel(choice), *args)

    portable = functools.partial(transforms.portable, functools.partial(form, routing.XLA), _ROUTING)
    kernels = functools.partial(transforms.kernel, kernel, _ROUTING, name=_NAME) if by_kernel else portable
    return dispatch.run(choice, kernels, portable, *lax.stop_gradient(inputs).by_rows())[0]


@functools.partial(jax.jit, static_argnums=range(1, 5))
def _attend(inputs: Inputs, choice: dispatch.Choice, options: Options, size: int, tuning: Tuning) -> call.Results:
    def by_kernels(lists: Batch, options: Options) -> call.Results:
        # Splitting a list costs a launch, and gains nothing once there are lists enough to fill the GPU.
        own = tuning._replace(blocks=1) if len(lists.table) >= tuning.blocks else tuning
        return call.kernels(choice)(lists, options, own)

    attend = functools.partial(parts.attend, options=options, size=size, room=tuning.scratch_bytes)
    return call.run(
        choice,
        inputs,
        portable=lambda x: attend(xla.attend, pools.widened(x.batch(options)), x.blocks),
        forward=lambda x: attend(by_kernels, x.batch(options), x.blocks),
        backward="it has no kernel",
    )
