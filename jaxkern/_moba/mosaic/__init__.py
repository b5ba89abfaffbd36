"""MoBA's Hopper kernels. The picked blocks run key-major: a block stays in an SM while its queries come to it."""

from jaxkern._moba.mosaic.routing import route
from jaxkern._moba.mosaic.sparse_backward import backward, backward_keys
from jaxkern._moba.mosaic.sparse_forward import forward, forward_keys

__all__ = ["backward", "backward_keys", "forward", "forward_keys", "route"]
