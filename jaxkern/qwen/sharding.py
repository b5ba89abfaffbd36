"""Partition specs for a model, and the few steps of it that have to know of an explicit mesh.

The operations split their own work by batch, head and expert. Without a mesh, nothing here changes anything.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxkern
from jaxkern import GatedDeltaNetState, LoraWeight
from jaxkern._common import checks
from jaxkern.qwen.model import MLP, Attention, Layer, Matrix, Model, MoE, is_dense


def partition_specs(
    model: Model, *, tensor: str | None = None, experts: str | None = None, fsdp: str | None = None
) -> Model:
    """The same tree with a `PartitionSpec` for each leaf. With no axis named, all are replicated, for data parallelism.

    Args:
        model: a model, or its shapes from `jax.eval_shape`.
        tensor: the mesh axis that splits heads, the inner channels of dense MLPs, and the vocabulary.
        experts: the one that splits the routed experts. It may be `tensor`.
        fsdp: the one that splits the rows of every large matrix. The batch has to be split over it too: `logits` and
            `loss` then gather one layer at a time.
    """
    if fsdp is not None and fsdp in (tensor, experts):
        raise ValueError(f"fsdp is {fsdp!r}; it should be an axis of the batch, and not that of tensor or experts")
    fill = lambda tree, spec: jax.tree.map(lambda _: spec, tree)

    def by_rows(w: Matrix, axis: str | None, *leading: str | None) -> Any:
        if isinstance(w, LoraWeight):
            return LoraWeight(by_rows(w.base, axis, *leading), P(*leading), P(*leading, axis))  # type: ignore[arg-type]
        return fill(w, P(*leading, tuple(name for name in (axis, fsdp) if name is not None) or None))

    def by_columns(w: Matrix, axis: str | None) -> Any:
        if _is_packed(w):  # Its columns cannot be split.
            return by_rows(w, axis)
        return P(fsdp, axis) if is_dense(w) else LoraWeight(P(fsdp, axis), P(None, axis), P())  # type: ignore[arg-type]

    def matrices(specs: Any, w: Any, axis: str | None, *names: str) -> Any:
        *inputs, out = names
        split = {name: by_rows(getattr(w, name), axis) for name in inputs} | {out: by_columns(getattr(w, out), axis)}
        return dataclasses.replace(specs, **split)

    def mixer(w: Any) -> Any:
        if isinstance(w, Attention):
            return matrices(fill(w, P()), w, tensor, "q_proj", "gate_proj", "k_proj", "v_proj", "out_proj")
        heads = None if _is_packed(w.out_proj) or w.tiled_out else tensor
        specs = dataclasses.replace(w.partition_specs(heads), a_proj=fill(w.a_proj, P()), b_proj=fill(w.b_proj, P()))
        return matrices(specs, w, heads, "q_proj", "k_proj", "v_proj", "z_proj", "out_proj")

    def mlp(w: MLP | MoE, axis: str | None) -> Any:
        if isinstance(w, MLP):
            return matrices(w, w, axis, "gate_proj", "up_proj", "down_proj")
        stacks = MLP(**{name: by_rows(stack, None, experts) for name, stack in vars(w.experts).items()})
        return dataclasses.replace(fill(w, P()), experts=stacks, shared=mlp(w.shared, None))

    return dataclasses.replace(
        fill(checks.instance("model", model, Model), P()),
        embedding=by_rows(model.embedding, tensor),
        layers=tuple(
            Layer(mixer=mixer(w.mixer), mlp_norm=fill(w.mlp_norm, P()), mlp=mlp(w.mlp, tensor)) for w in model.layers
        ),
        head=None if model.head is None else by_rows(model.head, tensor),
    )


def _is_packed(w: Matrix) -> bool:
    return not is_dense(w.base if isinstance(w, LoraWeight) else w)


def axes(x: Array) -> tuple[Any, ...]:
    """For each axis of `x`, the explicit mesh axes that split it, or None."""
    return (*jax.typeof(x).sharding.spec, *[None] * x.ndim)[: x.ndim]


def local_shape(x: Array) -> tuple[int, ...]:
    return jax.typeof(x).sharding.shard_shape(x.shape) if any(axes(x)) else x.shape


def _reshard(x: Array, *entries: Any) -> Array:
    return jax.reshard(x, jax.typeof(x).sharding.update(spec=P(*entries))) if any(axes(x)) else x


def whole(x: Array) -> Array:
    """Gathers the last axis."""
    return _reshard(x, *axes(x)[:-1])


def gather_for[T](x: Array, weights: T) -> T:
    """FSDP: gathers whatever is split over a mesh axis that also splits the batch of `x`."""
    batch = set(jax.tree.leaves(axes(x)))
    kept = lambda entry: tuple(name for name in jax.tree.leaves(entry) if name not in batch) or None
    return jax.tree.map(lambda w: _reshard(w, *map(kept, axes(w))), weights) if batch else weights


def refuse_fsdp(mixer: Any) -> None:
    """Tensor parallelism never splits the rows of a block's `out_proj`, so they tell of FSDP."""
    if not isinstance(mixer, Attention) and (split := axes(jax.tree.leaves(mixer.out_proj)[0])[0]) is not None:
        raise ValueError(
            f"the model is split for FSDP over {split!r}, which only `logits` and `loss` take, with the batch split "
            "over that axis too; otherwise use partition_specs without fsdp"
        )


def split_like[T](x: Array, f: Callable[..., T], *args: Any) -> T:
    """`f(*args)`, partitioned by the compiler, with the leading axes of its results split as those of `x` are."""
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(args))
    if (mesh := next((mesh for mesh in meshes if mesh.explicit_axes), None)) is None:
        return f(*args)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(f, axes=mesh.explicit_axes, out_sharding=P(*axes(x)))(*args)


def product_of_split_input(h: Array, weight: Matrix, implementation: Any) -> Array:
    """`h @ weight.T`, for `h` split by channels: one all-reduce, or two gathers for a weight split by rows."""
    if _is_packed(weight):
        return whole(jaxkern.quantized_matmul(whole(h), weight, implementation=implementation))
    summed = jax.typeof(h).sharding.update(spec=P(*axes(h)[:-1]))
    precision = "highest" if h.dtype.itemsize > 2 else "default"
    times = lambda x, w: jnp.einsum("...k,nk->...n", x, w.astype(x.dtype), precision=precision, out_sharding=summed)
    return times(h, weight) if is_dense(weight) else times(h, weight.base) + times(times(h, weight.a), weight.b)


def place_pool[T](mixer: Any, pool: T) -> T:
    """A layer's pool of slots or pages, with its heads on the devices that have the layer's."""
    refuse_fsdp(mixer)
    keys = getattr(jax.tree.leaves(mixer.k_proj)[0], "sharding", None)
    if not isinstance(keys, NamedSharding):
        return pool
    heads = lambda axis: keys.update(spec=P(*[None] * axis, *tuple(keys.spec)[:1]))
    is_slots = isinstance(pool, GatedDeltaNetState)
    return jax.device_put(pool, GatedDeltaNetState(*map(heads, (2, 2, 2, 1))) if is_slots else heads(2))  # type: ignore[arg-type]
