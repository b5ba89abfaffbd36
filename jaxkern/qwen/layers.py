"""The steps that training and serving share. `x` is the residual stream, `[..., hidden]`."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

import jaxkern
from jaxkern import Projection
from jaxkern._common import device, dispatch, promotion, transforms
from jaxkern._common.dispatch import Implementation
from jaxkern._common.floats import wide_dtype, widened
from jaxkern._common.layout import Layout, without_mesh
from jaxkern._weights import dense_product
from jaxkern._weights.projection import added_to, swiglu
from jaxkern._weights.prologue import Prologue
from jaxkern.qwen import mosaic_mlp, mosaic_router, sharding
from jaxkern.qwen.config import Config
from jaxkern.qwen.model import MLP, Attention, Layer, Matrix, Model, is_dense

_MOST_PAIRS = 2**20
_ROUTER = Layout({"x": "B .", "norm": ".", "scores": "B ."}, ("B .",) * 3)


def mosaic_or_xla(implementation: Implementation | None) -> Implementation | None:
    """For the operations that have no Triton kernel."""
    return "xla" if implementation == "triton" else implementation


def embed(model: Model, tokens: Array) -> Array:
    """Zeros for an id outside the vocabulary. Of a packed embedding, only these rows are decoded."""

    def rows(table: Matrix, tokens: Array) -> Array:
        if is_dense(table):
            return jnp.asarray(table).at[tokens].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        return table.take(tokens)

    return sharding.split_like(tokens, rows, model.embedding, tokens).astype(model.dtype)


def rms_norm(config: Config, x: Array, weight: Array) -> Array:
    return Prologue(weight, eps=config.rms_norm_eps).apply(x)


def attention[T](
    config: Config,
    w: Attention,
    x: Array,
    positions: Array,
    attend: Callable[[Array, Array, Array], tuple[Array, T]],
    implementation: Implementation | None,
) -> tuple[Array, T]:
    """`attend(q, k, v)` is the softmax itself. It returns its output and a new cache, which is passed on."""
    implementation = mosaic_or_xla(implementation)
    weights = [w.q_proj, w.k_proj, w.v_proj, w.gate_proj]
    *qkv, gate = _project_norm(config, x, w.input_norm, weights, implementation)
    q, k, v = (y.reshape(*x.shape[:-1], y.shape[-1] // config.head_dim, config.head_dim) for y in qkv)
    q, k = jaxkern.qk_norm_rope(
        *(q, k, positions, w.q_norm, w.k_norm),
        inv_freq=config.inv_freq(),
        attention_factor=config.yarn.attention_factor if config.yarn else 1.0,
        eps=config.rms_norm_eps,
        implementation=implementation,
    )
    out, cache = attend(q, k, v)
    return _add_product(x, out.reshape(gate.shape), w.out_proj, implementation, gate), cache


def feed_forward(config: Config, layer: Layer, x: Array, implementation: Implementation | None) -> Array:
    w, implementation = layer.mlp, mosaic_or_xla(implementation)
    if isinstance(w, MLP):
        (inner,) = _project_norm(config, x, layer.mlp_norm, [Projection(w.gate_proj, w.up_proj)], implementation)
        return _add_product(x, inner, w.down_proj, implementation)

    projections = [
        Projection(w.router, dtype=wide_dtype(x.dtype)),
        Projection(w.shared.gate_proj, w.shared.up_proj),
        Projection(w.shared_gate, dtype=wide_dtype(x.dtype)).sigmoid(),
    ]
    if mosaic_router.suits(config, x) and (choice := choose_kernel("qwen's router", implementation, x, w)):
        scores, inner, gate = _project_norm(config, x, layer.mlp_norm, projections, implementation)
        h, weights, chosen = _route_in_kernel(choice, config, x, layer.mlp_norm, scores)
    else:
        h = rms_norm(config, x, layer.mlp_norm)
        scores, inner, gate = jaxkern.fused_projections(h, projections, implementation=implementation)
        weights, chosen = sharding.split_like(x, functools.partial(_route, config), scores)
    stacks = w.experts.gate_proj, w.experts.up_proj, w.experts.down_proj
    routed = jaxkern.routed_experts(h, chosen, weights, *stacks, implementation=implementation)
    shared = Projection(w.shared.down_proj).shared_expert(x, routed, gate)
    return jaxkern.fused_projections(inner, [shared], implementation=implementation)[0][0]


def feed_forward_for_gradients(config: Config, layer: Layer, x: Array, implementation: Implementation | None) -> Array:
    """`feed_forward`, whose backward pass keeps the gate and up products of a dense bfloat16 MLP, and joins them again.

    A gate/up `Projection` would keep their join, which is half the memory, and do both products again.
    """
    w = layer.mlp
    if not (isinstance(w, MLP) and is_dense(w.gate_proj) and is_dense(w.up_proj) and x.dtype == jnp.bfloat16):
        return feed_forward(config, layer, x, implementation)
    rows = jax.ShapeDtypeStruct((math.prod(x.shape[:-1]), x.shape[-1]), x.dtype)
    suits = is_dense(w.down_proj) and dense_product.suits_gated(rows, Projection(w.gate_proj, w.up_proj, dtype=x.dtype))
    if suits and (choice := choose_kernel("qwen's MLP", implementation, x, w)):
        return _mlp_in_kernels(choice, config, x, layer.mlp_norm, w)
    return _mlp_by_projections(config, mosaic_or_xla(implementation), x, layer.mlp_norm, w)


def choose_kernel(operation: str, implementation: Implementation | None, *arrays: Any) -> dispatch.Choice | None:
    """For the model's own kernels, which need a Hopper GPU and no mesh. None leaves the step to the operations."""
    applies = without_mesh(arrays) and implementation in (None, "mosaic") and device.current().is_hopper
    return dispatch.choose(operation, implementation) if applies else None


@functools.partial(jax.jit, static_argnums=(0, 1))
def _mlp_in_kernels(choice: dispatch.Choice, config: Config, x: Array, norm: Array, w: MLP) -> Array:
    kernels = lambda x, norm, w: mosaic_mlp.mlp(config.rms_norm_eps, x, norm, w.gate_proj, w.up_proj, w.down_proj)
    dispatch.in_xla(choice.operation, "norm and other products", "only products with an epilogue have a kernel")
    portable = dispatch.standing_by(functools.partial(_mlp_by_projections, config, "xla"))
    return dispatch.run(choice, kernels, portable, x, norm, w)


def _mlp_by_projections(config: Config, implementation: Implementation | None, x: Array, norm: Array, w: MLP) -> Array:
    @jax.checkpoint
    def finish(x: Array, gate: Array, up: Array, down: Matrix) -> Array:
        inner = swiglu(widened(gate), widened(up)).astype(x.dtype)
        return _add_product(x, inner, down, implementation)

    return finish(x, *_project_norm(config, x, norm, [w.gate_proj, w.up_proj], implementation), w.down_proj)


def _top_k(scores: Array, k: int) -> tuple[Array, Array]:
    """`lax.top_k`. For a few tokens, comparing every pair takes two short launches, where its sort takes three."""
    if scores.size * scores.shape[-1] > _MOST_PAIRS:
        return lax.top_k(scores, k)
    index, own, others = jnp.arange(scores.shape[-1], dtype=jnp.int32), scores[..., None], scores[..., None, :]
    ahead = (others > own) | ((others == own) & lax.broadcast_to_rank(index < index[:, None], own.ndim))
    rank = ahead.sum(-1, dtype=jnp.int32)[..., None, :]
    is_pick = rank == lax.broadcast_to_rank(index[:k, None], own.ndim)
    return jnp.where(is_pick, others, 0).sum(-1), jnp.where(is_pick, lax.broadcast_to_rank(index, own.ndim), 0).max(-1)


def _route(config: Config, scores: Array) -> tuple[Array, Array]:
    """The weights and numbers of each token's experts."""
    best, chosen = _top_k(scores, config.num_experts_per_tok)
    # Each reduction would be a launch of its own. The first is the maximum, and the few picks are added one by one.
    odds = lambda among: jnp.exp(among - lax.stop_gradient(best[..., :1]))
    total = (
        functools.reduce(jnp.add, jnp.unstack(odds(best), axis=-1)) if config.norm_topk_prob else odds(scores).sum(-1)
    )
    return odds(best) / total[..., None], chosen


@functools.partial(jax.jit, static_argnums=(0, 1))
def _route_in_kernel(choice: dispatch.Choice, config: Config, *args: Array) -> tuple:
    """The norm of `x`, and `_route`, from `x`, the norm's weight and the scores."""
    parts = promotion.standard(lambda x, norm, scores: (rms_norm(config, x, norm), *_route(config, scores)))
    fused = functools.partial(mosaic_router.route, config)
    kernels = functools.partial(transforms.kernel_for, parts, fused, _ROUTER, name=choice.operation)
    return dispatch.run(choice, kernels, parts, *args)


def _project_norm(
    config: Config, x: Array, norm: Array, projections: list, implementation: Implementation | None
) -> tuple[Array, ...]:
    eps, jointly = config.rms_norm_eps, jaxkern.ProjectionConfig(jointly=True)
    return jaxkern.fused_projections(
        x, projections, input_norm=norm, eps=eps, implementation=implementation, config=jointly
    )


def _add_product(
    x: Array, h: Array, weight: Matrix, implementation: Implementation | None, gate: Array | None = None
) -> Array:
    """`x + (h ⊙ sigmoid(gate)) @ weight.T`."""
    if sharding.axes(h)[-1] is not None:
        return x + sharding.product_of_split_input(Prologue(gate=gate).apply(h), weight, implementation)
    return jaxkern.fused_projections(h, [added_to(x, weight)], input_gate=gate, implementation=implementation)[0]


def head(model: Model) -> Matrix:
    return model.embedding if model.head is None else model.head


def unembed(weight: Matrix, h: Array, implementation: Implementation | None) -> Array:
    """The logits of normalised hidden states, in at least float32."""
    projection = Projection(weight, dtype=wide_dtype(h.dtype))
    return jaxkern.fused_projections(h, [projection], implementation=mosaic_or_xla(implementation))[0]
