"""The block's parameters and its state."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

from jaxkern._block import checkpoints, xla
from jaxkern._checkpoints.tensors import Tensors
from jaxkern._common import checks, promotion, pytrees
from jaxkern._common.floats import wide_dtype
from jaxkern._weights.lora import AnyWeight, LoraWeight
from jaxkern._weights.weight import QuantizedWeight

_STATIC = {"static": True}


@pytrees.register
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class GatedDeltaNetParams:
    """The weights of one block, as a pytree. Each matrix is `[out, in]`: dense, a `QuantizedWeight` or a `LoraWeight`.

    Value head `h` reads key head `h // (Hv / Hk)`, so equal runs of heads can go to different devices.

    Attributes:
        input_norm: `[hidden]`, the RMS norm's multiplier. None skips that norm.
        q_proj, k_proj: `[Hk·K, hidden]`.
        v_proj, z_proj: `[Hv·V, hidden]`.
        b_proj, a_proj: `[Hv, hidden]`.
        q_conv, k_conv: `[width, Hk, K]`. Tap 0 multiplies the oldest input.
        v_conv: `[width, Hv, V]`.
        a_log, dt_bias: `[Hv]`, in `g = −exp(a_log)·softplus(a + dt_bias)`.
        out_norm: `[V]`, the gated norm's multiplier.
        out_proj: `[hidden, Hv·V]`.
        eps: of the input norm, and of the gated norm unless `out_eps` is given. Static, like the fields below.
        out_eps: of the gated norm.
        max_beta: in `beta = max_beta·sigmoid(b)`: 1, or 2 as in OLMo-Hybrid.
        tiled_out: whether the columns of `out_proj` are in GGUF's order, `[Hv / Hk, Hk, V]`.
        output_gate: the function of Z that multiplies the gated norm: "silu" or "sigmoid".
    """

    input_norm: Array | None
    q_proj: AnyWeight
    k_proj: AnyWeight
    v_proj: AnyWeight
    z_proj: AnyWeight
    b_proj: AnyWeight
    a_proj: AnyWeight
    q_conv: Array
    k_conv: Array
    v_conv: Array
    a_log: Array
    dt_bias: Array
    out_norm: Array
    out_proj: AnyWeight
    eps: float = dataclasses.field(default=1e-6, metadata=_STATIC)
    out_eps: float | None = dataclasses.field(default=None, metadata=_STATIC)
    max_beta: float = dataclasses.field(default=1.0, metadata=_STATIC)
    tiled_out: bool = dataclasses.field(default=False, metadata=_STATIC)
    output_gate: str = dataclasses.field(default="silu", metadata=_STATIC)

    @classmethod
    @promotion.standard
    def init(
        cls,
        key: Array,
        hidden_size: int,
        num_key_heads: int,
        num_value_heads: int,
        key_dim: int = 128,
        value_dim: int = 128,
        *,
        conv_width: int = 4,
        dtype: DTypeLike = jnp.float32,
        eps: float = 1e-6,
        max_beta: float = 1.0,
        output_gate: str = "silu",
    ) -> Self:
        """Random weights to train from. `a_log` and `dt_bias` are at least float32 whatever `dtype` is.

        Matrices and taps are normal with variance 1 / fan-in, and norms are 1. As in Mamba 2, `exp(a_log)` is uniform
        in [1, 16] and `softplus(dt_bias)` is log-uniform in [0.001, 0.1].
        """
        hidden, width = checks.integer("hidden_size", hidden_size), checks.integer("conv_width", conv_width, 2)
        keys = checks.integer("num_key_heads", num_key_heads), checks.integer("key_dim", key_dim)
        values = checks.integer("num_value_heads", num_value_heads), checks.integer("value_dim", value_dim)
        if values[0] % keys[0]:
            raise ValueError(f"num_value_heads is {values[0]}; it should be a multiple of num_key_heads, {keys[0]}")
        dtype, seeds = _float(dtype), iter(jax.random.split(key, 12))
        wide = wide_dtype(dtype)
        normal = lambda fan_in, *shape: (jax.random.normal(next(seeds), shape, wide) * fan_in**-0.5).astype(dtype)
        uniform = lambda low, high: jax.random.uniform(next(seeds), values[:1], wide, low, high)
        rows = {"q": keys, "k": keys, "v": values, "z": values, "b": values[:1], "a": values[:1]}
        return cls(
            input_norm=jnp.ones(hidden, dtype),
            **{f"{part}_proj": normal(hidden, math.prod(shape), hidden) for part, shape in rows.items()},
            **{f"{part}_conv": normal(width, width, *rows[part]) for part in "qkv"},
            a_log=jnp.log(uniform(1, 16)),
            dt_bias=jnp.log(jnp.expm1(jnp.exp(uniform(math.log(1e-3), math.log(1e-1))))),
            out_norm=jnp.ones(values[1], dtype),
            out_proj=normal(math.prod(values), hidden, math.prod(values)),
            eps=checks.number("eps", eps, positive=True),
            max_beta=checks.number("max_beta", max_beta, positive=True),
            output_gate=xla.check_output_gate("output_gate", output_gate),
        )

    @classmethod
    @promotion.standard
    def from_hf(cls, config: Mapping[str, Any], tensors: Mapping[str, Any] | Tensors, prefix: str = "") -> Self:
        """One layer of a Hugging Face Qwen3.5 or Qwen3-Next checkpoint.

        Args:
            config: the contents of `config.json`.
            tensors: what `load_hf` returns, or the files' own arrays by name, quantised or not.
            prefix: of the layer's names, such as `"model.layers.0."`.

        Raises:
            ValueError: a tensor is missing or misshapen, or the layer has a tensor or setting that the block lacks.
        """
        return cls(**checkpoints.from_hf(config, tensors, prefix))

    @classmethod
    @promotion.standard
    def from_gguf(cls, metadata: Mapping[str, Any], tensors: Mapping[str, Any] | Tensors, prefix: str = "") -> Self:
        """One layer of a Qwen3.5 or Qwen3-Next GGUF file, from `load_gguf`. `prefix` is such as `"blk.0."`."""
        return cls(**checkpoints.from_gguf(metadata, tensors, prefix))

    def partition_specs(self, heads: Any) -> Self:
        """The same tree with a `PartitionSpec` for each field, which splits the heads over the mesh axis `heads`."""
        specs: dict[str, Any] = {f"{part}_proj": _spec(getattr(self, f"{part}_proj"), P(heads)) for part in "qkvzba"}
        specs |= {f"{part}_conv": P(None, heads) for part in "qkv"}
        specs |= {"a_log": P(heads), "dt_bias": P(heads), "out_norm": P()}
        specs["out_proj"] = _spec(self.out_proj, P(None, heads))
        specs["input_norm"] = None if self.input_norm is None else P()
        return dataclasses.replace(self, **specs)


@pytrees.register
@dataclasses.dataclass(frozen=True, eq=False)
class GatedDeltaNetState:
    """What a block remembers of each sequence, as a pytree. With one batch axis it is also a pool of slots.

    Attributes:
        q_conv, k_conv: `[B, width − 1, Hk, K]`, the convolution's last inputs, oldest first.
        v_conv: `[B, width − 1, Hv, V]`.
        delta: `[B, Hv, K, V]` float32, the delta rule's state. In a pool it may be bfloat16 or float16.
    """

    q_conv: Array
    k_conv: Array
    v_conv: Array
    delta: Array

    @classmethod
    @promotion.standard
    def zeros(
        cls,
        params: GatedDeltaNetParams,
        batch_shape: int | Sequence[int] = (),
        dtype: DTypeLike = jnp.float32,
        *,
        delta_dtype: DTypeLike | None = None,
    ) -> Self:
        """The state before any token.

        `dtype` is that of the convolution's inputs: that of `x`, or a wider one. `delta_dtype` is float32 by default,
        and for a pool may be bfloat16 or float16.
        """
        params = checks.instance("params", params, GatedDeltaNetParams)
        sizes = batch_shape if isinstance(batch_shape, Sequence) else (batch_shape,)
        batch, dtype = tuple(checks.integer("batch_shape", size, 0) for size in sizes), _float(dtype)
        taps = (w.shape[-3:] for w in (params.q_conv, params.k_conv, params.v_conv))
        q, k, v = (jnp.zeros((*batch, width - 1, heads, size), dtype) for width, heads, size in taps)
        shape = (*batch, v.shape[-2], k.shape[-1], v.shape[-1])
        wide = wide_dtype(dtype)
        return cls(q, k, v, jnp.zeros(shape, wide if delta_dtype is None else _float(delta_dtype, "delta_dtype")))


def _spec(weight: AnyWeight, spec: Any) -> Any:
    """For a matrix whose rows, or columns, `spec` splits. Leaves that lack that axis are not split."""
    whole: Any = P()
    if isinstance(weight, LoraWeight):
        factors = (whole, spec) if len(spec) == 1 else (spec, whole)
        return LoraWeight(_spec(weight.base, spec), *factors)
    if isinstance(weight, QuantizedWeight) and weight.order is not None:
        return dataclasses.replace(jax.tree.map(lambda _: spec, weight), order=whole)
    return spec


def _float(dtype: DTypeLike, name: str = "dtype") -> jnp.dtype:
    return checks.float_dtype(name, jax.dtypes.canonicalize_dtype(dtype))
