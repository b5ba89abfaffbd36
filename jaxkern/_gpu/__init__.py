"""The toolkit that the Mosaic GPU kernels share. `sm90` has the parts that need a Hopper.

A primitive written in PTX cannot be interpreted. Call it through its module (`tiles.load(...)`), so that the tests
can put a twin in its place.
"""
