"""Overrides for the heuristics of the experts' kernels."""

import dataclasses
from typing import Literal

type Path = Literal["split_k", "panels", "sorted"]

_CHOICES = {"path": ("split_k", "panels", "sorted"), "rows": (64, 128, 192)}


@dataclasses.dataclass(frozen=True)
class ExpertsConfig:
    """How `routed_experts` and `grouped_matmul` divide their work. `None` leaves a choice to the library.

    The fields are free to change between releases.

    Attributes:
        path: the kernels of a `routed_experts` that is not differentiated. "split_k" takes each pick on its own,
            "panels" up to 8 picks of one expert together (for at most 1,024 picks), and "sorted" all of them.
        rows: how many rows of one group a tile of the grouped product has: 64, 128, or for dense weights 192.
    """

    path: Path | None = None
    rows: int | None = None

    def __post_init__(self) -> None:
        for name, allowed in _CHOICES.items():
            value = getattr(self, name)
            if value is not None and (type(value) is not type(allowed[0]) or value not in allowed):
                raise ValueError(f"{name} is {value!r}; it should be {', '.join(map(repr, allowed))} or None")
