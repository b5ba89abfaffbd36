"""MoBA's Hopper kernels. The picked blocks run key-major: a block stays in an SM while its queries come to it."""
