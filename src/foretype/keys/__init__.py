"""API keys: the file that holds them, and changes to it."""
