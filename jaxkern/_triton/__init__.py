"""Helpers that the Triton kernels share. Only `support` can be imported without the `triton` extra."""
