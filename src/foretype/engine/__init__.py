"""Policy: which sequences run, what is drafted, and what becomes of the samples. It knows no device."""
