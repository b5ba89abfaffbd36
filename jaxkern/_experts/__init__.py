"""Routed experts and the grouped matmul."""
