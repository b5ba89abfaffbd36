"""Overrides for the heuristics of MoBA's kernels."""

import dataclasses

from jaxkern._common import checks


@dataclasses.dataclass(frozen=True)
class MobaConfig:
    """How the MoBA kernels divide their work. The fields are free to change between releases.

    Attributes:
        run_length: a block's list of queries is shared out over SMs in runs of at most this many.
        workspace_bytes: how much memory the partial results may take. Heads, and then tokens, take turns to fit it.
    """

    run_length: int = 2048
    workspace_bytes: int = 1 << 30

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, checks.integer(field.name, getattr(self, field.name)))
