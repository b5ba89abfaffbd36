"""One row by each of the less common weight formats. A release that lacks them skips this suite, and no other."""

from collections.abc import Iterator

from benchmarks import weights
from benchmarks.case import Case
from jaxkern._weights.samples import OTHER_FORMATS


def cases() -> Iterator[Case]:
    return (weights.matmul(format, 1) for format in OTHER_FORMATS)
