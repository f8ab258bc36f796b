"""Checks and times the CUDA path on a card, offline, in parts. See docs/gpu-check.md."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]  # of the checkout, or of the unpacked bundle
