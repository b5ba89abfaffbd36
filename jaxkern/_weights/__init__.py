"""Quantised weights, and the projections that multiply by them."""
