"""Fast kernels for hybrid language models, as pure functions on JAX arrays."""

from jaxkern._common.dispatch import FallbackWarning
from jaxkern._delta_rule.config import DeltaRuleConfig

__version__ = "0.1.0"

__all__ = [
    "DeltaRuleConfig",
    "FallbackWarning",
]
