"""One small unit for each way to store a weight. Adding one touches no kernel."""
