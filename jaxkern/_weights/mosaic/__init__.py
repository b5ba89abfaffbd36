"""The Mosaic GPU kernels of the projections."""
