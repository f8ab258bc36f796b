"""Foretype: an inference server for autocomplete traffic. The client is in `foretype.client`."""
