"""Stage 3, the way through the cluster: submitting each choice, collecting its tokens, and failover."""
