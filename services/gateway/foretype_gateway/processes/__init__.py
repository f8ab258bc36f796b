"""Runs a gateway as several processes that share its ports, its metrics and its editors."""
