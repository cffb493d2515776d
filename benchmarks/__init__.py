"""Measurements too slow or too noisy for the tests. docs/benchmarks.md gives the method and the figures."""
