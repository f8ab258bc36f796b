"""The benchmarks that start a private cluster or a simulator, and the chaos run. They are not in the wheel."""
