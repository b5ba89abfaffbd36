"""Overrides for the heuristics of the projection kernels."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class ProjectionConfig:
    """How `quantized_matmul` and `fused_projections` divide their work. `None` leaves a choice to the library.

    The fields are free to change between releases.

    Attributes:
        max_few_rows: up to how many rows of `x` take the kernel that fuses projections into one launch.
        slabs: how many tiles of 16 rows of a quantised weight (1 or 2) a block of that kernel takes.
        warpgroups: over how many warpgroups (1 or 2) a block splits K. Neither this nor `slabs` changes a bit.
        prologue: whether that kernel applies an input norm or gate itself, where it can. `False` leaves them to XLA.
        jointly: lets a projection's kernel, and so its last bits, depend on the others in the call. From 17 to about
            128 rows, several quantised weights are then much faster.
    """

    max_few_rows: int | None = None
    slabs: int | None = None
    warpgroups: int | None = None
    prologue: bool | None = None
    jointly: bool = False

    def __post_init__(self) -> None:
        if self.max_few_rows is not None and (type(self.max_few_rows) is not int or self.max_few_rows < 0):
            raise ValueError(f"max_few_rows is {self.max_few_rows!r}; it should be an integer from 0 up, or None")
        if not isinstance(self.prologue, bool | None):
            raise ValueError(f"prologue is {self.prologue!r}; it should be True, False or None")
        if not isinstance(self.jointly, bool):
            raise ValueError(f"jointly is {self.jointly!r}; it should be True or False")
        for name, value in (("slabs", self.slabs), ("warpgroups", self.warpgroups)):
            if value is not None and (type(value) is not int or value not in (1, 2)):
                raise ValueError(f"{name} is {value!r}; it should be 1, 2 or None")
