"""Checkpoint files and quantisation schemes, read into named arrays and weights."""
