"""Moving a prompt's KV from a prefill worker to a decode worker."""
