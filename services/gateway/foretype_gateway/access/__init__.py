"""Stage 1, who may ask: API keys and limits."""
