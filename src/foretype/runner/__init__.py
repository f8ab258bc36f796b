"""Turns a plan into a step on a device. The engine sees only plan.py and base.py."""
