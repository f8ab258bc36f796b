"""What is known of an editor's project beyond its window, and how that is mixed with the model."""
