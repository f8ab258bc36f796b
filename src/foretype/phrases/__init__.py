"""Lists of phrases that a request can be kept to, as a decode worker holds them."""
