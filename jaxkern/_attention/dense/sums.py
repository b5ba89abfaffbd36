"""Where the Mosaic backward pass sums dQ. The thresholds come from an H100.

Adding it atomically from the kernel that keeps the keys takes five products a tile, and a kernel of its own seven. But
the additions run at L2's rate at best, and need an array of float32 zeros that is rounded afterwards.

Blocks trail each other by two steps for each head that they stream, so with a whole group, a row of dQ would leave L2
before the next block came to it. A block that adds to dQ therefore takes one query head. With grouped heads, dK and dV
then need such arrays too, which only long rows repay.
"""

_LONG_ROWS = {64: 2048, 128: 3072}  # In keys, by the width of the tiles.
_LONG_NARROW_ROWS = {64: 2048, 128: 4096}  # For heads narrower than their tiles.


def atomic_is_faster(width: int, dim: int, group: int, seen: int) -> bool:
    """For heads of `dim` in tiles of `width` columns, where a query sees up to about `seen` keys."""
    if width > 128:  # A block has half the keys, and so twice the additions for each product.
        return False
    return group == 1 or seen > (_LONG_ROWS if dim == width else _LONG_NARROW_ROWS)[width]
