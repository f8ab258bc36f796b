"""Text to tokens and back: prompts, healing, infill and stops."""
