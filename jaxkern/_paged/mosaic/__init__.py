"""The Mosaic GPU kernels of paged attention."""
