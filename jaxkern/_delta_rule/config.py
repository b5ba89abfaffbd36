"""Overrides for the heuristics of the gated delta rule's kernels."""

import dataclasses
from typing import Literal


@dataclasses.dataclass(frozen=True)
class DeltaRuleConfig:
    """How the kernels divide their work. `None` leaves a choice to the library.

    No field changes what is computed, and the fields are free to change between releases.

    Attributes:
        form: `"chunked"` takes 64 tokens at a time on the tensor cores; `"recurrent"` takes one.
        v_splits: over how many blocks (1, 2 or 4) each head's value channels are spread.
        pieces: into how many parts the chunked form cuts each sequence, to run them side by side.
    """

    form: Literal["chunked", "recurrent"] | None = None
    v_splits: int | None = None
    pieces: int | None = None

    def __post_init__(self) -> None:
        if self.form not in (None, "chunked", "recurrent"):
            raise ValueError(f"form is {self.form!r}; it should be 'chunked', 'recurrent' or None")
        if self.v_splits is not None and (type(self.v_splits) is not int or self.v_splits not in (1, 2, 4)):
            raise ValueError(f"v_splits is {self.v_splits!r}; it should be 1, 2, 4 or None")
        if self.pieces is not None and (type(self.pieces) is not int or self.pieces < 1):
            raise ValueError(f"pieces is {self.pieces!r}; it should be a positive integer or None")
