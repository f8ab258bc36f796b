"""Benchmarks that start what they measure."""
