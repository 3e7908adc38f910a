"""Speed, as ratios between things measured in turn in one run. See docs/benchmarks.md."""
