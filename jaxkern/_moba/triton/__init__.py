"""MoBA's routing and sparse kernels in Triton, with the interface of the Mosaic ones."""

from jaxkern._moba.triton.routing import route
from jaxkern._moba.triton.sparse import backward, backward_keys, forward, forward_keys

__all__ = ["backward", "backward_keys", "forward", "forward_keys", "route"]
