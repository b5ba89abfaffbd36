"""One step over any mix of prefill and decode, with the state that it continues."""

import dataclasses
import functools
from typing import Any, Self

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

import jaxkern
from jaxkern import GatedDeltaNetState, PagedKVCache
from jaxkern._common import checks, promotion, pytrees
from jaxkern._common.dispatch import Implementation
from jaxkern.qwen import layers, sharding
from jaxkern.qwen.model import Attention, Layer, Model


@pytrees.register
@dataclasses.dataclass(frozen=True, eq=False)
class State:
    """What a model remembers of its sequences, as a pytree.

    Attributes:
        layers: a pool of slots for each Gated DeltaNet layer, and a pool of pages for each attention layer. A slot or
            page number means the same sequence in all of them.
    """

    layers: tuple[GatedDeltaNetState | PagedKVCache, ...]

    @classmethod
    def create(
        cls,
        model: Model,
        num_slots: int,
        num_pages: int,
        page_size: int = 64,
        *,
        k_format: str = "bf16",
        v_format: str | None = None,
        delta_dtype: DTypeLike | None = None,
    ) -> Self:
        """Zeros, with their heads sharded as the model's are.

        The formats are those of `PagedKVCache.create`. The caches of a model that runs MoBA hold their `key_means`.
        `delta_dtype` is that of the delta rule's states: float32 by default, or bfloat16 or float16.
        """
        config, slots = checks.instance("model", model, Model).config, checks.integer("num_slots", num_slots)
        shape = num_pages, page_size, config.num_key_value_heads, config.head_dim
        if config.moba() and (size := config.moba_block_size) % checks.integer("page_size", page_size):
            raise ValueError(f"page_size is {page_size}; it should divide the model's MoBA block size, {size}")

        def pool(layer: Layer) -> Any:
            if isinstance(layer.mixer, Attention):
                return PagedKVCache.create(*shape, k_format=k_format, v_format=v_format, key_means=bool(config.moba()))
            return GatedDeltaNetState.zeros(layer.mixer, slots, model.dtype, delta_dtype=delta_dtype)

        return cls(tuple(sharding.place_pool(layer.mixer, pool(layer)) for layer in model.layers))


@promotion.standard
def step(
    model: Model,
    state: State,
    tokens: ArrayLike,
    cu_seqlens: ArrayLike,
    slots: ArrayLike,
    page_table: ArrayLike,
    kv_lens: ArrayLike,
    *,
    max_seqlen: int | None = None,
    read_slots: ArrayLike | None = None,
    save_slots: ArrayLike | None = None,
    logits_at: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> tuple[Array, State]:
    """Continues `S` sequences by any number of tokens each. Donate `state`, and it is updated in place.

    A sequence with no tokens, or with a slot outside the pool, is skipped: it writes nothing and its logits are zero.

    Args:
        model: the weights.
        state: from `State.create`, or from the last step.
        tokens: `[N]`, the new tokens of all sequences, end to end. Any after the last sequence are padding.
        cu_seqlens: `[S + 1]`. Sequence `i` is tokens `cu_seqlens[i]:cu_seqlens[i + 1]`.
        slots: `[S]`, each sequence's slot.
        page_table: `[S, pages]`, each sequence's pages in order. They have to hold `kv_lens` tokens.
        kv_lens: `[S]`, each sequence's length, this call's tokens included. One with no earlier tokens starts from a
            zero state, whatever its slot held.
        max_seqlen: a static bound on a sequence's new tokens. Give 1 for decode: it picks the fewest launches.
        read_slots: `[S]`, slots to start from instead, such as a shared prefix's.
        save_slots: `[N]`. The state after token `n` is also stored in this slot, if that is in the pool.
        logits_at: `[M]`, the places in `tokens` after which to return logits; by default each sequence's last.
        implementation: as for `logits`.

    Returns:
        float32 logits `[S, vocab]`, or `[M, vocab]` with `logits_at`; and the new state.
    """
    config, shapes = checks.instance("model", model, Model).config, checks.Shapes()
    _check_state(model, state)
    tokens, slots = shapes.indices("tokens", tokens, "N"), shapes.indices("slots", slots, "S")
    bounds = shapes.indices("cu_seqlens", cu_seqlens, f"{len(slots) + 1}")
    table, lengths = shapes.indices("page_table", page_table, "S pages"), shapes.indices("kv_lens", kv_lens, "S")
    sources = slots if read_slots is None else shapes.indices("read_slots", read_slots, "S")
    if not len(tokens):
        raise ValueError("tokens is empty; it should have at least one, which may be padding")

    counts = jnp.diff(bounds)
    live = (counts > 0) & (slots >= 0)
    if pools := [pool for pool in state.layers if isinstance(pool, GatedDeltaNetState)]:
        live &= slots < len(pools[0].delta)
    slots, sources = jnp.where(live, slots, -1), jnp.where(lengths > counts, sources, -1)

    # Each token's sequence and position. Padding and skipped tokens have sequence −1, and count as zeros.
    places = jnp.arange(len(tokens), dtype=jnp.int32)[:, None]
    owns = (live[None] & (bounds[None, :-1] <= places) & (places < bounds[None, 1:])).astype(jnp.int32)
    sequences = (owns * jnp.arange(1, len(slots) + 1, dtype=jnp.int32)[None]).sum(1) - 1
    positions = (owns * ((lengths - bounds[1:])[None] + places)).sum(1)
    lengths = jnp.where(live, lengths, 0)

    def attend(cache: PagedKVCache, q: Array, k: Array, v: Array) -> tuple[Array, PagedKVCache]:
        places = jaxkern.kv_slots(cache, table, sequences, positions)
        # Only quantised formats have a kernel to append them, so it cannot be asked for by name.
        appender: Any = "xla" if layers.mosaic_or_xla(implementation) == "xla" else None
        cache = jaxkern.append_kv(cache, k, v, places, implementation=appender)
        softmax: Any = jaxkern.paged_moba_attention if config.moba() else jaxkern.paged_attention
        softmax = functools.partial(softmax, **config.moba(), implementation=implementation)
        if max_seqlen == 1:  # With a row for each token, no layer needs a launch to zero the output for padding.
            return softmax(q[:, None], cache, table[sequences], jnp.where(sequences < 0, 0, positions + 1)), cache
        return softmax(q, cache, table, lengths, cu_q_lens=bounds, max_q_len=max_seqlen), cache

    x, new = layers.embed(model, jnp.where(sequences < 0, -1, tokens)), []
    pool: Any
    for layer, pool in zip(model.layers, state.layers, strict=True):
        sharding.refuse_fsdp(layer.mixer)
        if isinstance(layer.mixer, Attention):
            x, pool = layers.attention(
                config, layer.mixer, x, positions, functools.partial(attend, pool), implementation
            )
        else:
            x, pool = jaxkern.ragged_gated_delta_net(
                *(layer.mixer, x, pool, bounds, slots),
                read_slots=sources,
                save_slots=save_slots,
                max_seqlen=max_seqlen,
                implementation=implementation,
            )
        # Or XLA leaves each pool's update until the end, and keeps the layer's projections for it.
        x, pool = lax.optimization_barrier((x, pool))
        x = layers.feed_forward(config, layer, x, implementation)
        new.append(pool)

    last = jnp.where(live, bounds[1:] - 1, -1) if logits_at is None else shapes.indices("logits_at", logits_at, "M")
    x = x.at[last].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    return layers.unembed(layers.head(model), layers.rms_norm(config, x, model.norm), implementation), State(tuple(new))


def _check_state(model: Model, state: Any) -> None:
    paged = [isinstance(pool, PagedKVCache) for pool in checks.instance("state", state, State).layers]
    if paged != [isinstance(layer.mixer, Attention) for layer in model.layers]:
        raise ValueError("state's layers are not those of the model; it should come from State.create(model, ...)")
