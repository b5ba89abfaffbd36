"""The gated delta rule in Triton. `prepare` has the maths, and `launch` the heuristics."""

from jaxkern._delta_rule.triton.launch import backward, decode, forward, ragged, ragged_backward

__all__ = ["backward", "decode", "forward", "ragged", "ragged_backward"]
