"""The engine that both kinds of worker run."""
