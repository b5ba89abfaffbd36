"""MoBA over a paged cache. It has no kernel of its own: it routes as MoBA does, and attends as paged attention does."""
