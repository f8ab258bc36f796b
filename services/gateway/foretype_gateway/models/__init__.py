"""The models that this gateway offers: their names, their tokenizers, and which revisions have workers."""
