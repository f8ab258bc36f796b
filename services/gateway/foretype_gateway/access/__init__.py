"""Stage 1, who may ask: a Call and its CompletionRequest become an AdmittedRequest."""
