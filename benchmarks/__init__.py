"""Each stage beside the stock way to do it, timed in one run. See docs/performance.md."""
