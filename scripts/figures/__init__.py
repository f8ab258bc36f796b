"""Measures every published figure on one machine, and writes the tables. See docs/performance.md."""
