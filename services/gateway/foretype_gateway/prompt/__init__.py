"""Stage 3, what the model is asked: a RecognizedRequest becomes a PreparedRequest, in tokens."""
