"""Whole sequences at once: logits, and the loss."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

import jaxkern
from jaxkern._common import checks, dispatch, promotion, transforms
from jaxkern._common.dispatch import Implementation
from jaxkern._common.floats import wide_dtype
from jaxkern._common.layout import Layout, without_mesh
from jaxkern.qwen import layers, mosaic_loss, sharding
from jaxkern.qwen.config import Config
from jaxkern.qwen.model import Attention, Layer, Matrix, Model, is_dense

# The loss takes the tokens in at least `MIN_PIECES` pieces, each of at most `MAX_LOGITS` logits on a device.
# The kernel writes 16 bits for each in place of 32, so its pieces are twice as long.
MIN_PIECES, MAX_LOGITS = 8, 2**28
_PIECE = {"head": ". .", "h": "B .", "targets": "B"}
_LOSS, _GRADIENTS = Layout(_PIECE, ("",)), Layout(_PIECE, ("", ". .", "B ."))


@promotion.standard
def logits(
    model: Model,
    tokens: ArrayLike,
    *,
    segment_ids: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """The logits of the token after each one.

    Args:
        model: the weights.
        tokens: `[B, T]` ids.
        segment_ids: `[B, T]`. A run of equal ids is a document, whose positions start from 0. A negative id is padding,
            whose logits are zero.
        implementation: passed to every operation. With `"triton"`, those that have no Triton kernel take XLA.

    Returns:
        float32 `[B, T, vocab]`.
    """
    head, h, _ = _hidden(checks.Shapes(), model, tokens, segment_ids, False, implementation)
    return layers.unembed(head, h, implementation)


@promotion.standard
def loss(
    model: Model,
    tokens: ArrayLike,
    targets: ArrayLike,
    *,
    segment_ids: ArrayLike | None = None,
    recompute: bool = False,
    implementation: Implementation | None = None,
) -> Array:
    """The mean cross entropy of `logits(model, tokens)` against `targets`, without holding all the logits at once.

    Args:
        targets: `[B, T]`, already shifted. A negative one does not count, nor does one in padding; if none counts, the
            loss is 0. One past the vocabulary makes it infinite.
        recompute: keep only each layer's input for the backward pass, which then runs the layer again.
    """
    shapes = checks.Shapes()
    head, h, ids = _hidden(shapes, model, tokens, segment_ids, checks.flag("recompute", recompute), implementation)
    wanted = shapes.indices("targets", targets, "*B T")
    wanted = wanted if ids is None else jnp.where(ids < 0, -1, wanted)

    length, rows = shapes["T"], math.prod(sharding.local_shape(h)[:-2])
    suits = is_dense(head) and h.size > 0 and mosaic_loss.fits(head, h)
    choice = layers.choose_kernel("qwen.loss", implementation, head, h) if suits else None
    size = min(length // MIN_PIECES, MAX_LOGITS // max(1, rows * model.config.vocab_size))
    size = max(1, size if choice is None else 2 * size)
    total = _summed_loss(implementation, choice, head, _pieces(h, -2, size, 0), _pieces(wanted, -1, size, -1))
    return total / jnp.maximum(jnp.sum(wanted >= 0), 1).astype(total.dtype)


def _hidden(
    shapes: checks.Shapes, model: Model, tokens: Any, ids: Any, recompute: bool, implementation: Implementation | None
) -> tuple[Matrix, Array, Array | None]:
    """The head, what it multiplies, and the checked segment ids."""
    config, tokens = checks.instance("model", model, Model).config, shapes.indices("tokens", tokens, "*B T")
    positions = lax.broadcasted_iota(jnp.int32, tokens.shape, tokens.ndim - 1)
    if ids is not None:
        ids = shapes.segment_ids("segment_ids", ids, "*B T")
        starts = jnp.where(ids != jnp.roll(ids, 1, -1), positions, 0)
        positions, tokens = positions - lax.cummax(starts, ids.ndim - 1), jnp.where(ids < 0, -1, tokens)

    ends = sharding.gather_for(tokens, dataclasses.replace(model, layers=()))
    x, plain = layers.embed(ends, tokens), functools.partial(run_layer, config, implementation)
    run = jax.checkpoint(plain) if recompute else plain
    for layer in model.layers:
        x = run(layer, x, positions, ids)
    return layers.head(ends), layers.rms_norm(config, x, ends.norm), ids


def run_layer(
    config: Config, implementation: Implementation | None, layer: Layer, x: Array, positions: Array, ids: Array | None
) -> Array:
    layer = sharding.gather_for(x, layer)
    sharding.refuse_fsdp(layer.mixer)
    if isinstance(layer.mixer, Attention):
        softmax: Any = jaxkern.moba_attention if config.moba() else jaxkern.attention
        attend = lambda *qkv: (softmax(*qkv, **config.moba(), segment_ids=ids, implementation=implementation), None)
        x, _ = layers.attention(config, layer.mixer, x, positions, attend, implementation)
    else:
        x, _ = jaxkern.gated_delta_net(layer.mixer, x, segment_ids=ids, implementation=implementation)
    return layers.feed_forward_for_gradients(config, layer, x, implementation)


def _pieces(x: Array, axis: int, size: int, fill: int) -> Array:
    """Cuts an axis into pieces of `size`, which a new first axis counts."""
    axis, count = axis % x.ndim, -(-x.shape[axis] // size)
    x = jnp.pad(x, [(0, count * size - n if i == axis else 0) for i, n in enumerate(x.shape)], constant_values=fill)
    return jnp.moveaxis(x.reshape(*x.shape[:axis], count, size, *x.shape[axis + 1 :]), axis, 0)


def _cross_entropy(scores: Array, targets: Array) -> Array:
    # No constant here has the logits' size, as a `where` would make: JAX moves those out of the loop, into memory.
    is_target = lax.broadcast_to_rank(jnp.arange(scores.shape[-1], dtype=jnp.int32), scores.ndim) == targets[..., None]
    picked = jnp.where(targets < scores.shape[-1], (scores * is_target.astype(scores.dtype)).sum(-1), -jnp.inf)
    return jnp.where(targets < 0, 0, jax.nn.logsumexp(scores, -1) - picked).sum()


def _piece_loss(
    implementation: Implementation | None, choice: dispatch.Choice | None, head: Matrix, h: Array, targets: Array
) -> Array:
    if choice is None:
        return _cross_entropy(layers.unembed(head, h, implementation), targets)
    kernel = lambda *args: transforms.kernel(mosaic_loss.loss, _LOSS, *args, name=choice.operation)[0]
    portable = dispatch.standing_by(functools.partial(_piece_loss, "xla", None))
    return dispatch.run(choice, kernel, portable, head, h, targets)


def _piece_gradients(
    implementation: Implementation | None, choice: dispatch.Choice | None, head: Matrix, h: Array, targets: Array
) -> tuple:
    """A piece's loss, and its gradients for `head` and `h`."""
    if choice is not None:
        dispatch.in_xla(choice.operation, "products of the gradient", "only products with an epilogue have a kernel")
        kernel = functools.partial(transforms.kernel, mosaic_loss.loss_and_gradients, _GRADIENTS, name=choice.operation)
        portable = dispatch.standing_by(functools.partial(_piece_gradients, "xla", None))
        return dispatch.run(choice, kernel, portable, head, h, targets)
    scores, pull_back = jax.vjp(functools.partial(layers.unembed, implementation=implementation), head, h)
    value, d_scores = jax.value_and_grad(_cross_entropy)(scores, targets)
    d_head, d_h = pull_back(d_scores)
    # XLA adds a float32 product to the sum as it goes, where no sum over devices comes between the two.
    if is_dense(head) and h.dtype == jnp.bfloat16 and without_mesh(scores):
        d_head = jnp.einsum("...n,...k->nk", d_scores.astype(h.dtype), h, preferred_element_type=scores.dtype)
    return value, d_head, d_h


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _summed_loss(
    implementation: Implementation | None, choice: dispatch.Choice | None, head: Matrix, h: Array, targets: Array
) -> Array:
    return lax.map(lambda piece: _piece_loss(implementation, choice, head, *piece), (h, targets)).sum()


@_summed_loss.defjvp
@promotion.standard
def _(implementation: Implementation | None, choice: dispatch.Choice | None, primals: tuple, tangents: tuple) -> tuple:
    """Takes each piece's gradients while its logits are there, so that none is computed twice.

    The head's gradient is summed over the pieces in float32. A scan's own derivative would sum it in the head's dtype.
    """
    head, h, targets = primals
    floats = lambda tree: [x for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.floating)]

    def add(sums: list[Array], piece: tuple) -> tuple[list[Array], tuple]:
        value, d_head, d_h = _piece_gradients(implementation, choice, head, *piece)
        return [total + d.astype(total.dtype) for total, d in zip(sums, floats(d_head), strict=True)], (value, d_h)

    zeros = [jnp.zeros_like(x, wide_dtype(h.dtype)) for x in floats(head)]
    d_head, (values, d_h) = lax.scan(add, zeros, (h, targets))
    pairs = zip([*d_head, d_h], floats(tangents[:2]), strict=True)
    return values.sum(), sum(jnp.sum(d.astype(values.dtype) * t.astype(values.dtype)) for d, t in pairs)
