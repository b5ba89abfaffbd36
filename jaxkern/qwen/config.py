"""A model's sizes and options, read from and written as transformers' `config.json`."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from jaxkern._checkpoints.settings import Settings
from jaxkern._common import checks

# Each `model_type`, and the class that transformers runs it with.
ARCHITECTURES = {
    "qwen3_5_text": "Qwen3_5ForCausalLM",
    "qwen3_5_moe_text": "Qwen3_5MoeForCausalLM",
    "qwen3_next": "Qwen3NextForCausalLM",
}
_MODEL_TYPES = {alias: name for name in ARCHITECTURES for alias in (name.removesuffix("_text"), name)}
LINEAR, FULL = "linear_attention", "full_attention"

# Keys that would change the result, with the values that these models have.
_FIXED = {
    "hidden_act": ("silu", "swish"),
    "output_gate_type": ("silu", "swish"),
    "attention_bias": (False,),
    "attn_output_gate": (True,),
    "use_sliding_window": (False,),
    "linear_allow_neg_eigval": (False,),
}
_GROUPED_HEADS = {"num_attention_heads": "num_key_value_heads", "linear_num_value_heads": "linear_num_key_heads"}
_SIZES = "vocab_size", "hidden_size", *_GROUPED_HEADS, *_GROUPED_HEADS.values()
_DEFAULT_SIZES = {
    "head_dim": 256,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "max_position_embeddings": 32768,
}
_EXPERT_SIZES = "num_experts", "num_experts_per_tok", "moe_intermediate_size", "shared_expert_intermediate_size"
_MOBA_SIZES = "moba_block_size", "moba_top_k"


@dataclasses.dataclass(frozen=True)
class Yarn:
    """YaRN, which stretches RoPE's slow pairs by `factor`. The fields are those of `rope_parameters`."""

    factor: float
    original_max_position_embeddings: int
    attention_factor: float
    beta_fast: float
    beta_slow: float
    truncate: bool


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """A text model's settings. It is hashable, and its fields have the names and meanings of transformers' own.

    The exceptions are `rotary_dim`, the rotated channels of a head; `yarn`; and `mlp_only_layers`, which lists every
    layer that has no experts. A size that the model has no use for is 0. `moba_block_size` and `moba_top_k` are this
    library's own: see `with_moba`.
    """

    model_type: str
    layer_types: tuple[str, ...]
    mlp_only_layers: tuple[int, ...]
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    linear_num_key_heads: int
    linear_num_value_heads: int
    linear_key_head_dim: int
    linear_value_head_dim: int
    linear_conv_kernel_dim: int
    num_experts: int
    num_experts_per_tok: int
    moe_intermediate_size: int
    shared_expert_intermediate_size: int
    norm_topk_prob: bool
    rms_norm_eps: float
    rotary_dim: int
    rope_theta: float
    yarn: Yarn | None
    max_position_embeddings: int
    tie_word_embeddings: bool
    eos_token_id: tuple[int, ...]
    moba_block_size: int = 0
    moba_top_k: int = 0

    @classmethod
    def from_dict(cls, whole: Mapping[str, Any]) -> Self:
        """Reads the contents of `config.json`, flat or with a `text_config`. It refuses what it cannot apply."""
        outer = Settings("config", whole)
        flat = _merged("config's text_config", whole, outer.get("text_config", {}))
        found = Settings("config", flat)
        for key, allowed in _FIXED.items():
            found.choice(key, allowed, allowed[0])
        usual = "qwen3_5_moe" if found.get("num_experts", 0) else "qwen3_5"
        model_type, layer_types = _MODEL_TYPES[found.choice("model_type", _MODEL_TYPES, usual)], _layer_types(found)
        dense = _dense_layers(found, model_type, len(layer_types))
        sizes = {key: found.integer(key) for key in _SIZES}
        sizes |= {key: found.integer(key, default) for key, default in _DEFAULT_SIZES.items()}
        sizes |= {key: found.integer(key) if len(dense) < len(layer_types) else 0 for key in _EXPERT_SIZES}
        if any(found.get(key, 0) for key in _MOBA_SIZES):
            sizes |= {key: found.integer(key) for key in _MOBA_SIZES}
        sizes["intermediate_size"] = found.integer("intermediate_size") if dense else 0
        for more, fewer in _GROUPED_HEADS.items():
            if sizes[more] % sizes[fewer]:
                raise ValueError(f"config's {more} is {sizes[more]}; it should be a multiple of its {fewer}")
        if sizes["num_experts_per_tok"] > sizes["num_experts"]:
            raise ValueError(f"config's num_experts_per_tok is above its num_experts, {sizes['num_experts']}")

        given = found.get("rope_scaling", None) or found.get("rope_parameters", {})
        rope = Settings("config", _merged("config's rope_parameters", flat, given))
        rotary = int(sizes["head_dim"] * rope.number("partial_rotary_factor", 0.25))
        if rotary % 2 or not 0 < rotary <= sizes["head_dim"]:
            raise ValueError(f"config's partial_rotary_factor rotates {rotary} channels of {sizes['head_dim']}")
        return cls(
            model_type=model_type,
            layer_types=layer_types,
            mlp_only_layers=dense,
            **sizes,
            norm_topk_prob=model_type != "qwen3_next" or found.flag("norm_topk_prob", True),
            rms_norm_eps=found.number("rms_norm_eps", 1e-6),
            rotary_dim=rotary,
            rope_theta=rope.number("rope_theta", 10000.0),
            yarn=_yarn(rope, sizes["max_position_embeddings"]),
            tie_word_embeddings=any(level.flag("tie_word_embeddings", False) for level in (outer, found)),
            eos_token_id=indices("config's eos_token_id", found.get("eos_token_id", None)),
        )

    def to_dict(self) -> dict[str, Any]:
        """The contents of a text model's `config.json`."""
        fields = dataclasses.asdict(self)
        yarn, rotary = fields.pop("yarn"), fields.pop("rotary_dim")
        rope = {"rope_type": "yarn", **yarn} if yarn else {"rope_type": "default"}
        rope |= {"rope_theta": fields.pop("rope_theta"), "partial_rotary_factor": rotary / self.head_dim}
        if self.model_type != "qwen3_next":
            del fields["mlp_only_layers"], fields["norm_topk_prob"]
        used = {key: list(x) if isinstance(x, tuple) else x for key, x in fields.items() if x or isinstance(x, bool)}
        layers, architecture = len(self.layer_types), ARCHITECTURES[self.model_type]
        return {"architectures": [architecture], **used, "num_hidden_layers": layers, "rope_parameters": rope}

    def moba(self) -> dict[str, Any]:
        """The options that the attention layers give to MoBA; none if they are dense."""
        return {"block_size": self.moba_block_size, "top_k": self.moba_top_k} if self.moba_top_k else {}

    def inv_freq(self) -> np.ndarray:
        """The angle by which each rotary pair turns from one position to the next."""
        pairs = np.arange(self.rotary_dim // 2)
        frequencies = self.rope_theta ** (-2 * pairs / self.rotary_dim)
        if (yarn := self.yarn) is not None:
            # Pairs that turn more than `beta_fast` times in the original context stay as they are, those that turn
            # fewer than `beta_slow` times are slowed by `factor`, and the ones between are blended.
            turns = yarn.original_max_position_embeddings / (2 * math.pi)
            low, high = (len(pairs) * math.log(turns / n, self.rope_theta) for n in (yarn.beta_fast, yarn.beta_slow))
            low, high = (math.floor(low), math.ceil(high)) if yarn.truncate else (low, high)
            low, high = max(low, 0), min(high, self.rotary_dim - 1)
            slowed = np.clip((pairs - low) / (high - low or 1e-3), 0, 1)
            frequencies = frequencies * (1 - slowed + slowed / yarn.factor)
        return frequencies.astype(np.float32)


def indices(name: str, ids: Any) -> tuple[int, ...]:
    """Token ids or layer numbers, given as one, as a list, or as None."""
    ids = ids if isinstance(ids, list | tuple) else [] if ids is None else [ids]
    return tuple(dict.fromkeys(checks.integer(name, token, 0) for token in ids))


def _merged(name: str, outer: Mapping[str, Any], inner: Any) -> dict[str, Any]:
    """A key may stand in a section of the config or above it. The section's wins, unless it is null."""
    if not isinstance(inner, Mapping):
        raise TypeError(f"{name} is {type(inner).__name__}; it should be a dict")
    return {**outer, **{key: value for key, value in inner.items() if value is not None}}


def _layer_types(found: Settings) -> tuple[str, ...]:
    if "layer_types" not in found:
        interval = found.integer("full_attention_interval", 4)
        return tuple(LINEAR if (i + 1) % interval else FULL for i in range(found.integer("num_hidden_layers")))
    kinds = found.get("layer_types")
    if not isinstance(kinds, list | tuple) or not kinds or any(kind not in (LINEAR, FULL) for kind in kinds):
        raise ValueError(f"config's layer_types is {kinds!r}; it should be a list of {LINEAR!r} and {FULL!r}")
    if (count := found.integer("num_hidden_layers", len(kinds))) != len(kinds):
        raise ValueError(f"config's layer_types has {len(kinds)} entries, and its num_hidden_layers is {count}")
    return tuple(kinds)


def _dense_layers(found: Settings, model_type: str, count: int) -> tuple[int, ...]:
    if model_type == "qwen3_5_moe_text":
        return ()
    if model_type == "qwen3_5_text" or found.get("num_experts", None) == 0:
        return tuple(range(count))
    listed = indices("config's mlp_only_layers", found.get("mlp_only_layers", None))
    every = found.integer("decoder_sparse_step", 1)
    return tuple(i for i in range(count) if i in listed or (i + 1) % every)


def _yarn(rope: Settings, longest: int) -> Yarn | None:
    if rope.choice("rope_type", ("default", "yarn"), rope.get("type", "default")) == "default":
        return None
    original = rope.integer("original_max_position_embeddings", longest)
    factor = rope.number("factor", longest / original)
    sharpening = lambda weight: 1 + 0.1 * weight * math.log(max(factor, 1))
    usual = sharpening(1)
    if rope.get("mscale", None) and rope.get("mscale_all_dim", None):
        usual = sharpening(rope.number("mscale")) / sharpening(rope.number("mscale_all_dim"))
    betas = rope.number("beta_fast", 32), rope.number("beta_slow", 1)
    return Yarn(factor, original, rope.number("attention_factor", usual), *betas, rope.flag("truncate", True))
