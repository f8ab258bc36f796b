"""`foretype lsp`: brings the editing stream into an editor. docs/language-server.md has its rules."""
