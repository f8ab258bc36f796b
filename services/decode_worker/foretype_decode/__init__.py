"""The decode worker: the running batch, and the cache that editors come back to."""
