"""Attention over contiguous keys, of which each query sees one range."""
