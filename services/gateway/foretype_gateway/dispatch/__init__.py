"""Stage 4, the way through the cluster: a PreparedRequest becomes Choices, each with one Attempt at a time."""
