"""FastVideo's helpers, as torch operations. foveal's own operator does not use them."""
