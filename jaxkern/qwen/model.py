"""A model's weights, as dataclass pytrees, and random ones to start from.

Every matrix is `[out, in]`: a dense array, a `QuantizedWeight` or a `LoraWeight`. A norm's weight is its whole
multiplier, not the difference from 1 that checkpoints store.
"""

import dataclasses
import functools
import itertools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxkern import GatedDeltaNetParams, LoraWeight, QuantizedWeight
from jaxkern._common import checks, promotion, pytrees
from jaxkern._common.floats import wide_dtype
from jaxkern.qwen.config import LINEAR, Config

type Matrix = Any  # An array, a QuantizedWeight or a LoraWeight.


@pytrees.register
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Attention:
    """Softmax attention with an output gate.

    Attributes:
        input_norm: `[hidden]`.
        q_proj, gate_proj: `[Hq·D, hidden]`.
        k_proj, v_proj: `[Hkv·D, hidden]`.
        q_norm, k_norm: `[D]`.
        out_proj: `[hidden, Hq·D]`.
    """

    input_norm: Array
    q_proj: Matrix
    gate_proj: Matrix
    k_proj: Matrix
    v_proj: Matrix
    q_norm: Array
    k_norm: Array
    out_proj: Matrix


@pytrees.register
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class MLP:
    """`down·(silu(gate·x) ⊙ (up·x))`.

    Attributes:
        gate_proj, up_proj: `[inner, hidden]`.
        down_proj: `[hidden, inner]`.
    """

    gate_proj: Matrix
    up_proj: Matrix
    down_proj: Matrix


@pytrees.register
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class MoE:
    """Routed experts, and one that every token uses.

    Attributes:
        router: `[E, hidden]`.
        experts: an `MLP` whose matrices have a leading axis of `E`.
        shared: the shared expert.
        shared_gate: `[1, hidden]`. Its sigmoid weighs the shared expert.
    """

    router: Matrix
    experts: MLP
    shared: MLP
    shared_gate: Matrix


@pytrees.register
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Layer:
    """`x += mixer(x)`, then `x += mlp(rms_norm(x)·mlp_norm)`. A mixer holds its own input norm."""

    mixer: GatedDeltaNetParams | Attention
    mlp_norm: Array
    mlp: MLP | MoE


@pytrees.register
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Model:
    """A whole text model.

    Attributes:
        embedding: `[vocab, hidden]`.
        layers: in order.
        norm: `[hidden]`, the last norm.
        head: `[vocab, hidden]`, or None if the embedding is the head too.
        config: static, like `dtype`.
        dtype: the name of the activations' dtype. Matrices are rounded to it when used, whatever they are stored in.
    """

    embedding: Matrix
    layers: tuple[Layer, ...]
    norm: Array
    head: Matrix | None
    config: Config = dataclasses.field(metadata={"static": True})
    dtype: str = dataclasses.field(metadata={"static": True})

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", dtype_name(self.dtype))

    def __repr__(self) -> str:
        return f"Model({self.config.model_type}, {len(self.layers)} layers of {self.config.hidden_size}, {self.dtype})"


def with_moba(model: Model, *, block_size: int | None = None, top_k: int | None) -> Model:
    """The same weights, with every attention layer run as MoBA. It is part of the config, which `save` keeps.

    Args:
        block_size: keys in a block. To serve the model, it has to be a multiple of the cache's page size.
        top_k: earlier blocks for each query, not counting its own. `None` makes the layers dense again.
    """
    config = checks.instance("model", model, Model).config
    size, picks = (
        (0, 0) if top_k is None else (checks.integer("block_size", block_size), checks.integer("top_k", top_k))
    )
    return dataclasses.replace(model, config=dataclasses.replace(config, moba_block_size=size, moba_top_k=picks))


def dtype_name(dtype: DTypeLike) -> str:
    return checks.float_dtype("dtype", jnp.dtype(jax.dtypes.canonicalize_dtype(dtype))).name


def is_dense(weight: Matrix) -> bool:
    return weight is not None and not isinstance(weight, QuantizedWeight | LoraWeight)


def cast[T](weights: T, dtype: str) -> T:
    """Dense matrices in `dtype`. Norms, gates' vectors and convolutions are small, and take at least float32."""

    def one(path: tuple, x: Any) -> Any:
        is_small = x.ndim == 1 or jax.tree_util.keystr(path).endswith("_conv")
        return x.astype(wide_dtype(dtype) if is_small else dtype) if is_dense(x) else x

    return jax.tree.map_with_path(one, weights, is_leaf=lambda node: isinstance(node, QuantizedWeight))


@promotion.standard
def init(
    key: Array, config: Mapping[str, Any] | Config, *, dtype: DTypeLike = jnp.bfloat16, weight_format: str | None = None
) -> Model:
    """A model with random weights. Matrices are normal with variance 1 / fan-in, and norms are 1.

    Args:
        key: a PRNG key.
        config: the contents of `config.json`, or another model's `config`.
        dtype: of the matrices and the activations.
        weight_format: a format of `QuantizedWeight.quantize`. Each large matrix is quantised as it is made, the
            embedding included. Routers and the delta rule's gates stay dense.
    """
    c, name = config if isinstance(config, Config) else Config.from_dict(config), dtype_name(dtype)
    hidden, count = c.hidden_size, itertools.count()
    new_key = lambda: jax.random.fold_in(key, next(count))
    ones = lambda size: jnp.ones(size, wide_dtype(name))
    small = lambda *shape: _normal(new_key(), shape, name)
    packed = lambda x: x if weight_format is None else QuantizedWeight.quantize(x, weight_format)
    large = lambda *shape: packed(small(*shape))

    def block() -> GatedDeltaNetParams:
        params = _block(new_key(), c, name)
        fields = "q_proj", "k_proj", "v_proj", "z_proj", "out_proj"
        return dataclasses.replace(params, **{field: packed(getattr(params, field)) for field in fields})

    def attention() -> Attention:
        q, kv = c.num_attention_heads * c.head_dim, c.num_key_value_heads * c.head_dim
        return Attention(
            input_norm=ones(hidden),
            q_proj=large(q, hidden),
            gate_proj=large(q, hidden),
            k_proj=large(kv, hidden),
            v_proj=large(kv, hidden),
            q_norm=ones(c.head_dim),
            k_norm=ones(c.head_dim),
            out_proj=large(hidden, q),
        )

    def mlp(inner: int, *experts: int) -> MLP:
        gate, up = large(*experts, inner, hidden), large(*experts, inner, hidden)
        return MLP(gate_proj=gate, up_proj=up, down_proj=large(*experts, hidden, inner))

    def moe() -> MoE:
        experts, shared = mlp(c.moe_intermediate_size, c.num_experts), mlp(c.shared_expert_intermediate_size)
        return MoE(router=small(c.num_experts, hidden), experts=experts, shared=shared, shared_gate=small(1, hidden))

    # The two largest come first, while there is room for what making them takes.
    embedding = large(c.vocab_size, hidden)
    head = None if c.tie_word_embeddings else large(c.vocab_size, hidden)
    layers = tuple(
        Layer(
            mixer=block() if kind == LINEAR else attention(),
            mlp_norm=ones(hidden),
            mlp=mlp(c.intermediate_size) if i in c.mlp_only_layers else moe(),
        )
        for i, kind in enumerate(c.layer_types)
    )
    return Model(embedding=embedding, layers=layers, norm=ones(hidden), head=head, config=c, dtype=name)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _normal(key: Array, shape: tuple[int, ...], dtype: str) -> Array:
    return (jax.random.normal(key, shape) * shape[-1] ** -0.5).astype(dtype)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _block(key: Array, c: Config, dtype: str) -> GatedDeltaNetParams:
    heads = c.linear_num_key_heads, c.linear_num_value_heads, c.linear_key_head_dim, c.linear_value_head_dim
    width = c.linear_conv_kernel_dim
    return cast(GatedDeltaNetParams.init(key, c.hidden_size, *heads, conv_width=width, eps=c.rms_norm_eps), dtype)
