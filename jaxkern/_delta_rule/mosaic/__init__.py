"""The gated delta rule on Hopper. `chunks` has the maths, and `sweep` the heuristics."""

from jaxkern._delta_rule.mosaic.dense import backward, forward
from jaxkern._delta_rule.mosaic.pooled import ragged, ragged_backward
from jaxkern._delta_rule.mosaic.recurrent import decode

__all__ = ["backward", "decode", "forward", "ragged", "ragged_backward"]
