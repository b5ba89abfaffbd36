"""Fast kernels for hybrid language models, as pure functions on JAX arrays."""

from jaxkern._attention.api import attention
from jaxkern._attention.forms import ATTENTION_RESIDUALS
from jaxkern._block.api import gated_delta_net, ragged_gated_delta_net
from jaxkern._block.forms import GATED_DELTA_NET_RESIDUALS
from jaxkern._block.params import GatedDeltaNetParams, GatedDeltaNetState
from jaxkern._checkpoints.gguf_file import load_gguf
from jaxkern._checkpoints.hf import load_hf
from jaxkern._common.bundle import Bundle
from jaxkern._common.device import target
from jaxkern._common.dispatch import FallbackWarning, PartialFallbackWarning, Step
from jaxkern._common.explanation import Explanation, explain
from jaxkern._delta_rule.api import gated_delta_rule, ragged_gated_delta_rule
from jaxkern._delta_rule.config import DeltaRuleConfig
from jaxkern._delta_rule.forms import DELTA_RULE_RESIDUALS
from jaxkern._experts.api import EXPERT_RESIDUALS, grouped_matmul, routed_experts
from jaxkern._experts.config import ExpertsConfig
from jaxkern._moba.api import MOBA_BLOCKS, moba_attention, moba_select, moba_weights
from jaxkern._moba.config import MobaConfig
from jaxkern._moba.paged.api import paged_moba_attention
from jaxkern._paged.api import paged_attention
from jaxkern._paged.append import append_kv, kv_slots
from jaxkern._paged.cache import PagedKVCache
from jaxkern._paged.call import PAGED_ATTENTION_RESIDUALS
from jaxkern._paged.config import PagedAttentionConfig
from jaxkern._paged.merge import merge_attention
from jaxkern._paged.pages import copy_pages, gather_kv
from jaxkern._rope.api import ROPE_RESIDUALS, qk_norm_rope
from jaxkern._weights.api import fused_projections, quantized_matmul
from jaxkern._weights.config import ProjectionConfig
from jaxkern._weights.forms import PROJECTION_RESIDUALS
from jaxkern._weights.lora import LoraWeight, trainable
from jaxkern._weights.projection import Projection
from jaxkern._weights.weight import QuantizedWeight

__version__ = "0.2.0"

__all__ = [
    "ATTENTION_RESIDUALS",
    "DELTA_RULE_RESIDUALS",
    "EXPERT_RESIDUALS",
    "GATED_DELTA_NET_RESIDUALS",
    "MOBA_BLOCKS",
    "PAGED_ATTENTION_RESIDUALS",
    "PROJECTION_RESIDUALS",
    "ROPE_RESIDUALS",
    "Bundle",
    "DeltaRuleConfig",
    "ExpertsConfig",
    "Explanation",
    "FallbackWarning",
    "GatedDeltaNetParams",
    "GatedDeltaNetState",
    "LoraWeight",
    "MobaConfig",
    "PagedAttentionConfig",
    "PagedKVCache",
    "PartialFallbackWarning",
    "Projection",
    "ProjectionConfig",
    "QuantizedWeight",
    "Step",
    "append_kv",
    "attention",
    "copy_pages",
    "explain",
    "fused_projections",
    "gated_delta_net",
    "gated_delta_rule",
    "gather_kv",
    "grouped_matmul",
    "kv_slots",
    "load_gguf",
    "load_hf",
    "merge_attention",
    "moba_attention",
    "moba_select",
    "moba_weights",
    "paged_attention",
    "paged_moba_attention",
    "qk_norm_rope",
    "quantized_matmul",
    "ragged_gated_delta_net",
    "ragged_gated_delta_rule",
    "routed_experts",
    "target",
    "trainable",
]
