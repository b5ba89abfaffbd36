"""The gated delta rule in Triton. `prepare` has the maths, and `launch` the heuristics."""

from jaxkern._delta_rule.triton.launch import backward, forward, ragged

__all__ = ["backward", "forward", "ragged"]
