"""Stage 4, what is shown: the text, usage and timings that a front end sends to its client."""
