"""Turns one layer of a checkpoint into the fields of `GatedDeltaNetParams`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkern._checkpoints.rows import pick
from jaxkern._checkpoints.settings import Settings
from jaxkern._checkpoints.tensors import Tensors
from jaxkern._common.floats import widened
from jaxkern._weights.lora import AnyWeight

# What a layer holds besides this block: its MLP or experts, their norm, and a draft layer's own tensors.
_OTHER_HF_TENSORS = (r"mlp\..*", r"post_attention_layernorm\..*")
_OTHER_GGUF_TENSORS = (r"ffn_.*", r"post_attention_norm\..*", r"nextn\..*")
# These only say how the weights were first drawn.
_OTHER_HF_SETTINGS = ("linear_a_log_(min|max)", "linear_dt_(min|max|init_floor)")
_GGUF_ARCHITECTURES = ("qwen35", "qwen35moe", "qwen3next")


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


def _projections(parts: str, weight: AnyWeight, rows: list[np.ndarray]) -> dict[str, AnyWeight]:
    return {f"{part}_proj": pick(weight, own) for part, own in zip(parts, rows, strict=True)}


def _interleaved(found: Tensors, module: str, parts: str, sizes: _Sizes) -> dict[str, AnyWeight]:
    """Splits one of Qwen3-Next's matrices, which keep each key head's rows of all their parts together."""
    totals = dict(q=sizes.keys, k=sizes.keys, v=sizes.values, z=sizes.values, b=sizes.heads, a=sizes.heads)
    widths = [totals[part] // sizes.key_heads for part in parts]
    weight = found.matrix(module, sizes.key_heads * sum(widths), sizes.hidden)
    rows = np.arange(weight.shape[0]).reshape(sizes.key_heads, -1)
    return _projections(parts, weight, np.split(rows, np.cumsum(widths)[:-1], axis=1))


def _taps(sizes: _Sizes, taps: Array, rows: list[np.ndarray]) -> dict[str, Array]:
    heads = sizes.key_heads, sizes.key_heads, sizes.heads
    return {f"{p}_conv": taps[r].T.reshape(sizes.width, n, -1) for p, r, n in zip("qkv", rows, heads, strict=True)}


def from_hf(config: Mapping[str, Any], tensors: Mapping[str, Any] | Tensors, prefix: str) -> dict[str, Any]:
    settings = Settings("config", config)
    if "text_config" in settings:
        settings = Settings("config", config["text_config"])
    names = "num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim"
    sizes = _Sizes(settings.integer("hidden_size"), *(settings.integer(f"linear_{name}") for name in names))
    settings.choice("hidden_act", ("silu", "swish"), "silu")
    gate = settings.choice("output_gate_type", ("silu", "swish", "sigmoid"), "silu")
    fields: dict[str, Any] = {
        "eps": settings.number("rms_norm_eps", 1e-6),
        "max_beta": 2.0 if settings.flag("linear_allow_neg_eigval", False) else 1.0,
        "output_gate": "sigmoid" if gate == "sigmoid" else "silu",
    }
    settings.finish("linear_.*", skip=_OTHER_HF_SETTINGS)

    layer = Tensors(tensors, prefix, config)
    found = Tensors(layer, "linear_attn")
    if any(map(found.has_matrix, ("in_proj_qkvz", "in_proj_ba"))) or settings.get("model_type", "") == "qwen3_next":
        fields |= _interleaved(found, "in_proj_qkvz", "qkvz", sizes) | _interleaved(found, "in_proj_ba", "ba", sizes)
    else:
        matrix = lambda name, rows: found.matrix(f"in_proj_{name}", rows, sizes.hidden)
        fields |= _projections("qkv", matrix("qkv", sizes.channels), sizes.qkv_rows())
        fields |= {f"{p}_proj": matrix(p, sizes.values if p == "z" else sizes.heads) for p in "zba"}
    fields |= _taps(sizes, found.array("conv1d.weight", sizes.channels, 1, sizes.width)[:, 0], sizes.qkv_rows())
    fields |= {
        "input_norm": 1 + widened(layer.array("input_layernorm.weight", sizes.hidden)),  # 16 bits would round the sum.
        "a_log": widened(found.array("A_log", sizes.heads)),
        "dt_bias": widened(found.array("dt_bias", sizes.heads)),
        "out_norm": found.array("norm.weight", sizes.value),
        "out_proj": found.matrix("out_proj", sizes.hidden, sizes.values),
    }
    layer.finish(skip=_OTHER_HF_TENSORS)
    return fields


def from_gguf(metadata: Mapping[str, Any], tensors: Mapping[str, Any] | Tensors, prefix: str) -> dict[str, Any]:
    whole = Settings("metadata", metadata)
    if (architecture := whole.get("general.architecture")) not in _GGUF_ARCHITECTURES:
        wanted = " or ".join(map(repr, _GGUF_ARCHITECTURES))
        raise ValueError(f"the file's architecture is {architecture!r}; it should be {wanted}")
    settings, found = whole.under(f"{architecture}."), Tensors(tensors, prefix)
    hidden, names = settings.integer("embedding_length"), ("group_count", "time_step_rank", "state_size", "inner_size")
    key_heads, heads, key, values = (settings.integer(f"ssm.{name}") for name in names)
    sizes = _Sizes(hidden, key_heads, heads, key, values // heads, settings.integer("ssm.conv_kernel"))
    # In a tiled file, value head `h` reads key head `h % Hk`. Qwen3-Next's are not tiled. Ollama may label one as
    # qwen35moe, and then only `ssm_ba` tells.
    is_next = architecture == "qwen3next" or found.has_matrix("ssm_ba")
    tiled = settings.flag("ssm.v_head_reordered", not is_next) and heads > key_heads
    fields: dict[str, Any] = {"eps": settings.number("attention.layer_norm_rms_epsilon")}
    settings.finish(r"ssm\..*")

    # Rows are put in our order; packed columns cannot be.
    order = np.arange(heads).reshape(-1, key_heads).T.ravel() if tiled else np.arange(heads)
    channels = np.arange(sizes.values).reshape(heads, -1)[order].ravel()
    q, k, v = sizes.qkv_rows()
    rows = [q, k, v[channels]]
    out_proj, rates = found.matrix("ssm_out", hidden, sizes.values), -widened(found.array("ssm_a", heads))
    if not isinstance(rates, jax.core.Tracer) and not (rates >= 0).all():
        raise ValueError(f"the tensor '{found.prefix}ssm_a' has a value above 0 or NaN; it should be −exp(A_log)")
    if found.has_matrix("ssm_in") and not tiled:  # The first Qwen3-Next files kept Hugging Face's `in_proj_qkvz`.
        fields |= _interleaved(found, "ssm_in", "qkvz", sizes)
    else:
        fields |= _projections("qkv", found.matrix("attn_qkv", sizes.channels, hidden), rows)
        fields["z_proj"] = pick(found.matrix("attn_gate", sizes.values, hidden), channels)
    if found.has_matrix("ssm_ba") and not tiled:
        fields |= _interleaved(found, "ssm_ba", "ba", sizes)
    else:
        fields["b_proj"] = pick(found.matrix("ssm_beta", heads, hidden), order)
        fields["a_proj"] = pick(found.matrix("ssm_alpha", heads, hidden), order)
    if tiled and isinstance(out_proj, Array):
        out_proj, tiled = out_proj[:, channels], False
    fields |= _taps(sizes, found.array("ssm_conv1d.weight", sizes.channels, sizes.width), rows)
    fields |= {
        "input_norm": found.array("attn_norm.weight", hidden),
        "a_log": jnp.log(rates)[order],
        "dt_bias": widened(found.array("ssm_dt" if "ssm_dt" in found else "ssm_dt.bias", heads))[order],  # Ollama's.
        "out_norm": found.array("ssm_norm.weight", sizes.value),
        "out_proj": out_proj,
        "tiled_out": tiled,
    }
    found.finish(skip=_OTHER_GGUF_TENSORS)
    return fields
