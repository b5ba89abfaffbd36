"""Where the Mosaic backward pass sums dQ. The thresholds come from an H100.

Adding it atomically from the kernel that keeps the keys takes five products a tile, and a kernel of its own seven. But
the additions run at L2's rate at best, and need an array of float32 zeros that is rounded afterwards. Blocks trail each
other by two steps for each head that they stream, so with a whole group, a row of dQ leaves L2 before the next block
comes to it.
"""

import enum


class Sums(enum.Enum):
    OWN_KERNEL = enum.auto()
    BY_GROUP = enum.auto()  # Atomically, from blocks that stream every query head of their KV head.
    BY_HEAD = enum.auto()  # Atomically, from blocks that stream one query head. They add to dK and dV atomically too.


def fastest(width: int, group: int, seen: int) -> Sums:
    """For tiles of `width` columns, where a query sees up to about `seen` keys."""
    if width > 128:  # A block has half the keys, and so twice the additions for each product.
        return Sums.OWN_KERNEL
    if group == 1:
        return Sums.BY_GROUP
    if seen > 4096:
        return Sums.BY_HEAD
    return Sums.OWN_KERNEL if width == 128 else Sums.BY_GROUP
