"""Speed and learning benchmarks. See docs/benchmarks.md."""
