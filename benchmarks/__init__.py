"""Speed and memory against their targets. docs/benchmarks.md has the method and the figures."""
