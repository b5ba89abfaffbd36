"""Fast kernels for hybrid language models, as pure functions on JAX arrays."""

from jaxkern._common.dispatch import FallbackWarning
from jaxkern._delta_rule.api import gated_delta_rule, ragged_gated_delta_rule
from jaxkern._delta_rule.config import DeltaRuleConfig
from jaxkern._delta_rule.forms import DELTA_RULE_RESIDUALS

__version__ = "0.1.0"

__all__ = [
    "DELTA_RULE_RESIDUALS",
    "DeltaRuleConfig",
    "FallbackWarning",
    "gated_delta_rule",
    "ragged_gated_delta_rule",
]
