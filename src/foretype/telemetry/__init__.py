"""Logs, traces and metrics. None of them ever holds a prompt, an answer or a secret."""
