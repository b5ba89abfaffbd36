"""Mixture of block attention (MoBA): each query attends to its own block of keys and to a few that it picks."""
