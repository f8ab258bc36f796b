"""How much each kind of evidence counts, in log-odds. scripts/fit_mixture.py writes this file."""

PLACE: dict[str, float] = {
    "files": -0.96,
    "level": 1.48,
    "matched length": 0.45,
    "whole line": 2.33,
    "same line above": 0.75,
    "written": -0.94,
    "written age": 0.97,
    "below": -0.17,
    "distance": 0.11,
    "deleted": -2.01,
    "deleted age": 0.78,
    "above": -0.39,
}

CURSOR: dict[str, float] = {
    "always": 1.51,
    "in mid-line": -1.5,
    "blank line": -1.49,
    "word length": 0.24,
    "typed letters": 0.08,
    "no known edit": -0.3,
    "inserted": -0.56,
    "edits on the line": -0.06,
    "deleted": -1.89,
    "paired": -0.94,
}

MODEL: dict[str, float] = {
    "always": 0.67,
    "first": -0.01,
    "in a word": 0.11,
    "word length": -0.44,
    "length": -0.3,
    "blank line": -0.75,
    "new word in mid-line": -0.71,
    "words follow": -1.06,
    "repeats what follows": -4.7,
    "model's log-probability": 0.52,
    "model's log-odds": 0.51,
    "agreeing": -0.04,
    "others": -0.1,
    "share": 1.94,
}

COUNTS: dict[str, float] = {
    "always": -2.55,
    "first": 0.14,
    "in a word": 0.45,
    "word length": 0.24,
    "length": -0.58,
    "blank line": 0.28,
    "new word in mid-line": -0.58,
    "words follow": -0.26,
    "repeats what follows": -3.07,
    "model's log-probability": 0.18,
    "model's log-odds": -0.13,
    "no model": 0.8,
    "agreeing": 0.66,
    "others": -0.48,
    "share": 0.58,
}
