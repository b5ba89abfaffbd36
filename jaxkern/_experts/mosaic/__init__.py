"""The Mosaic GPU kernels of the routed experts."""
