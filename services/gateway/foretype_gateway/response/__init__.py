"""Stage 5, what is shown: a Completion gives the Chunks, Usage and Timings that a front end sends."""
