"""Paged attention over float caches in Triton. It has no backward kernel."""

from jaxkern._paged.triton.launch import attend

__all__ = ["attend"]
