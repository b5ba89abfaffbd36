"""MoBA over a paged cache. It routes by the pages' mean keys, and attends with paged attention's kernels."""
