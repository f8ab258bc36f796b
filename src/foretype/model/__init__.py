"""A checkpoint's files and configuration, read without loading a weight."""
