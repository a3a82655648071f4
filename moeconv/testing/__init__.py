"""Synthetic checkpoints, for the demo, the benchmarks and the tests."""
