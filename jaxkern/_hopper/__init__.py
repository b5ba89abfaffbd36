"""Building blocks that the Mosaic GPU kernels share.

A helper written in PTX cannot be interpreted. Call it through its module (`tiles.load(...)`), so that the tests
can put a twin in its place.
"""
