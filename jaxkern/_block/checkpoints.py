"""Turns one layer of a checkpoint into the fields of `GatedDeltaNetParams`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkern._common import checks
from jaxkern._weights.formats.layout import TILE
from jaxkern._weights.weight import QuantizedWeight, Weight


@dataclasses.dataclass(frozen=True)
class _Sizes:
    hidden: int
    key_heads: int
    heads: int
    key: int
    value: int
    width: int

    def __post_init__(self) -> None:
        if self.heads % self.key_heads:
            raise ValueError(
                f"there are {self.heads} value heads; that should be a multiple of {self.key_heads} key heads"
            )

    @property
    def keys(self) -> int:
        return self.key_heads * self.key

    @property
    def values(self) -> int:
        return self.heads * self.value

    @property
    def channels(self) -> int:
        return 2 * self.keys + self.values

    def qkv_rows(self) -> list[np.ndarray]:
        return np.split(np.arange(self.channels), [self.keys, 2 * self.keys])


class _Tensors:
    """Looks tensors up, and names the one that is missing or misshapen."""

    def __init__(self, tensors: Mapping[str, Any], prefix: str) -> None:
        if not isinstance(tensors, Mapping):
            raise TypeError(f"tensors is {type(tensors).__name__}; it should be a dict of arrays")
        prefix = checks.instance("prefix", prefix, str)
        self.tensors, self.prefix = tensors, prefix + "." * (prefix[-1:] not in ("", "."))

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.tensors

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            similar = next((f"; there is {key!r}" for key in self.tensors if key.endswith(name)), "")
            raise ValueError(f"the tensor {self.prefix + name!r} is missing{similar}")
        return self.tensors[self.prefix + name]

    def array(self, name: str, *shape: int) -> Array:
        return checks.Shapes().floats(self.prefix + name, self[name], " ".join(map(str, shape)))

    def matrix(self, module: str, rows: int, columns: int) -> Weight:
        name, scale = f"{module}.weight", f"{module}.weight_scale"
        if f"{name}_g_idx" in self:
            raise ValueError(
                f"the tensor {self.prefix + name}_g_idx reorders a weight's groups, which is not supported"
            )
        if f"{name}_packed" in self:
            zero_points = self.tensors.get(f"{self.prefix}{name}_zero_point")
            name += "_packed"
            weight = self._quantized(name, QuantizedWeight.from_int4, self[name], self[scale], zero_points)
        elif scale in self:
            weight = self._quantized(name, QuantizedWeight.from_fp8, self[name], self[scale])
        elif not isinstance(weight := self[name], QuantizedWeight):
            return self.array(name, rows, columns)
        checks.Shapes().match(self.prefix + name, weight.shape, f"{rows} {columns}")
        return weight

    def _quantized(self, name: str, build: Any, *sources: Any) -> QuantizedWeight:
        try:
            return build(*sources)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{self.prefix + name}: {error}") from None


def _setting(source: str, settings: Mapping[str, Any], key: str) -> Any:
    if not isinstance(settings, Mapping):
        raise TypeError(f"{source} is {type(settings).__name__}; it should be a dict")
    if key not in settings:
        raise ValueError(f"{source} has no {key!r}")
    return settings[key]


def _rows(weight: Weight, rows: np.ndarray) -> Weight:
    """A quantised weight stays packed if the rows are whole tiles. Others, such as the gates', are decoded exactly."""
    rows = rows.ravel()
    if np.array_equal(rows, np.arange(weight.shape[0])):
        return weight
    if not isinstance(weight, QuantizedWeight):
        return weight[rows]
    tiles = rows[::TILE] // TILE
    if not np.array_equal(rows, (tiles[:, None] * TILE + np.arange(TILE)).ravel()):
        return weight.take(rows)
    return dataclasses.replace(jax.tree.map(lambda x: x[tiles], weight), fill=(0, weight.fill[1]))


def _projections(parts: str, weight: Weight, rows: list[np.ndarray]) -> dict[str, Weight]:
    return {f"{part}_proj": _rows(weight, own) for part, own in zip(parts, rows, strict=True)}


def _taps(sizes: _Sizes, taps: Array, rows: list[np.ndarray]) -> dict[str, Array]:
    heads = sizes.key_heads, sizes.key_heads, sizes.heads
    return {f"{p}_conv": taps[r].T.reshape(sizes.width, n, -1) for p, r, n in zip("qkv", rows, heads, strict=True)}


def _wide(x: Array) -> Array:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def from_hf(config: Mapping[str, Any], tensors: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    if isinstance(config, Mapping) and "text_config" in config:
        config = config["text_config"]
    names = "num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim"
    keys = "hidden_size", *(f"linear_{name}" for name in names)
    sizes = _Sizes(*(checks.integer(f"config's {key}", _setting("config", config, key)) for key in keys))
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        raise ValueError(f"config's hidden_act is {config['hidden_act']!r}; it should be 'silu'")
    found, group = _Tensors(tensors, prefix), sizes.heads // sizes.key_heads
    matrix = lambda name, rows: found.matrix(f"linear_attn.in_proj_{name}", rows, sizes.hidden)

    def packed(parts: str, *widths: int) -> dict[str, Weight]:  # Qwen3-Next keeps each key head's rows together.
        rows = np.arange(sizes.key_heads * sum(widths)).reshape(sizes.key_heads, -1)
        return _projections(parts, matrix(parts, rows.size), np.split(rows, np.cumsum(widths)[:-1], axis=1))

    names_of_next = (f"linear_attn.in_proj_{m}.weight{suffix}" for m in ("qkvz", "ba") for suffix in ("", "_packed"))
    if any(name in found for name in names_of_next) or config.get("model_type") == "qwen3_next":
        fields = packed("qkvz", sizes.key, sizes.key, group * sizes.value, group * sizes.value)
        fields |= packed("ba", group, group)
    else:
        fields = _projections("qkv", matrix("qkv", sizes.channels), sizes.qkv_rows())
        fields |= {f"{p}_proj": matrix(p, sizes.values if p == "z" else sizes.heads) for p in "zba"}
    taps = found.array("linear_attn.conv1d.weight", sizes.channels, 1, sizes.width)[:, 0]
    return {
        **fields,
        **_taps(sizes, taps, sizes.qkv_rows()),
        "input_norm": 1 + _wide(found.array("input_layernorm.weight", sizes.hidden)),  # 16 bits would round the sum.
        "a_log": _wide(found.array("linear_attn.A_log", sizes.heads)),
        "dt_bias": _wide(found.array("linear_attn.dt_bias", sizes.heads)),
        "out_norm": found.array("linear_attn.norm.weight", sizes.value),
        "out_proj": found.matrix("linear_attn.out_proj", sizes.hidden, sizes.values),
        "eps": checks.number("config's rms_norm_eps", config.get("rms_norm_eps", 1e-6), positive=True),
    }


def from_gguf(metadata: Mapping[str, Any], tensors: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    architecture = _setting("metadata", metadata, "general.architecture")
    if architecture not in ("qwen35", "qwen35moe"):
        raise ValueError(f"the file's architecture is {architecture!r}; it should be 'qwen35' or 'qwen35moe'")
    setting = lambda key: (f"{architecture}.{key}", _setting("metadata", metadata, f"{architecture}.{key}"))
    names = "group_count", "time_step_rank", "state_size", "inner_size", "conv_kernel"
    keys = "embedding_length", *(f"ssm.{name}" for name in names)
    hidden, key_heads, heads, key, values, width = (checks.integer(*setting(name)) for name in keys)
    sizes, found = _Sizes(hidden, key_heads, heads, key, values // heads, width), _Tensors(tensors, prefix)

    # The file's value head `h` reads key head `h % Hk`. Rows are put in our order; packed columns cannot be.
    order = np.arange(heads).reshape(-1, key_heads).T.ravel()
    channels = np.arange(sizes.values).reshape(heads, -1)[order].ravel()
    q, k, v = sizes.qkv_rows()
    rows = [q, k, v[channels]]
    out_proj, rates = found.matrix("ssm_out", hidden, sizes.values), -_wide(found.array("ssm_a", heads))
    if not isinstance(rates, jax.core.Tracer) and not (rates >= 0).all():
        raise ValueError(f"the tensor '{found.prefix}ssm_a' has a value above 0 or NaN; it should be −exp(A_log)")
    return {
        **_projections("qkv", found.matrix("attn_qkv", sizes.channels, hidden), rows),
        **_taps(sizes, found.array("ssm_conv1d.weight", sizes.channels, width), rows),
        "z_proj": _rows(found.matrix("attn_gate", sizes.values, hidden), channels),
        "b_proj": _rows(found.matrix("ssm_beta", heads, hidden), order),
        "a_proj": _rows(found.matrix("ssm_alpha", heads, hidden), order),
        "input_norm": found.array("attn_norm.weight", hidden),
        "a_log": jnp.log(rates)[order],
        "dt_bias": _wide(found.array("ssm_dt.bias", heads))[order],
        "out_norm": found.array("ssm_norm.weight", sizes.value),
        "out_proj": out_proj if isinstance(out_proj, QuantizedWeight) else out_proj[:, channels],
        "tiled_out": isinstance(out_proj, QuantizedWeight) and heads > key_heads,
        "eps": checks.number(*setting("attention.layer_norm_rms_epsilon"), positive=True),
    }
