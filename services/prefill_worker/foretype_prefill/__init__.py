"""The prefill worker: a prompt's KV and its first token."""
