"""Stage 2, what the model is asked: which model and editor, the prompt's tokens, and what is already known."""
