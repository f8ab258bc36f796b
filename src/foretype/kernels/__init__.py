"""The back ends that carry out the decoder's operations."""
