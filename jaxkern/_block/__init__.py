"""The Gated DeltaNet block: norm, projections, convolution, delta rule, gated norm and output projection."""
