"""Fast kernels for hybrid language models, as pure functions on JAX arrays."""

from jaxkern._common.dispatch import FallbackWarning
from jaxkern._delta_rule.api import gated_delta_rule, ragged_gated_delta_rule
from jaxkern._delta_rule.config import DeltaRuleConfig
from jaxkern._delta_rule.forms import DELTA_RULE_RESIDUALS
from jaxkern._paged.api import PAGED_ATTENTION_RESIDUALS, paged_attention
from jaxkern._paged.cache import PagedKVCache, append_kv, copy_pages, gather_kv, kv_slots
from jaxkern._paged.config import PagedAttentionConfig
from jaxkern._paged.merge import merge_attention

__version__ = "0.1.0"

__all__ = [
    "DELTA_RULE_RESIDUALS",
    "PAGED_ATTENTION_RESIDUALS",
    "DeltaRuleConfig",
    "FallbackWarning",
    "PagedAttentionConfig",
    "PagedKVCache",
    "append_kv",
    "copy_pages",
    "gated_delta_rule",
    "gather_kv",
    "kv_slots",
    "merge_attention",
    "paged_attention",
    "ragged_gated_delta_rule",
]
