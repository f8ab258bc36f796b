"""Measures what `foretype lsp` adds to a keystroke, and how long it takes to start. It needs a running gateway.

The same keystrokes go in turn through the language server and straight through the Python client, each with the same
options. Both have been answered once before, so that the model's own time, which varies more, is out of the way.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from foretype.client import Client
from foretype.lsp.settings import LspSettings
from foretype.lsp.styles import Style, options_for
from support.language_client import language_server

TYPED = "total = total + compute_the_value(index, 'é😀') * weight"
ROUNDS = 6  # the first is not counted
STARTS = 5


def text_of(lines: int) -> str:
    """▮ is in the middle."""
    rows = [f"value_{number} = compute_the_value({number}, 'é😀') * weight\n" for number in range(lines - 1)]
    return "".join([*rows[: lines // 2], "▮\n", *rows[lines // 2 :]])


def keystrokes(settings: LspSettings, root: Path, lines: int) -> dict[str, float]:
    text = text_of(lines)
    start = text.index("▮")
    options = options_for(Style.LINE, settings) | {"path": "a.py", "language": "python"}
    key = settings.api_key.get_secret_value() if settings.api_key else None
    pairs = []
    with (
        language_server(root, "--address", settings.address, "--answer-within-ms", 0) as editor,
        Client(settings.address, key, settings.trust()) as client,
        client.open_document(text.replace("▮", ""), **options) as document,
    ):
        file = editor.open("a.py", text)
        for _ in range(ROUNDS):
            for cursor, character in enumerate(TYPED, start):
                # Worked out beforehand, as this script is slow at finding a line, and an editor is not.
                before, after = file.place_of(cursor), dict(file.place_of(cursor))
                after["character"] += len(character.encode("utf-16-le")) // 2
                file.text = file.text[:cursor] + character + file.text[cursor:]
                began = time.perf_counter()
                file.send_change({"range": {"start": before, "end": before}, "text": character})
                here = {"textDocument": {"uri": file.uri}, "position": after, "context": {"triggerKind": 2}}
                reply = editor.request("textDocument/inlineCompletion", **here).result()
                through_s = time.perf_counter() - began
                time.sleep(0.02)
                began = time.perf_counter()
                document.edit(cursor, 0, character)
                direct = document.complete(cursor + 1).text
                pairs.append((through_s, time.perf_counter() - began))
                time.sleep(0.02)
                if "".join(item["insertText"] for item in reply["items"]) != direct:
                    sys.exit(f"the two answers differ; {editor.status()}")
            file.edit(start, start + len(TYPED), "")
            document.edit(start, len(TYPED), "")
    counted = pairs[len(TYPED) :]
    added = sorted(through - direct for through, direct in counted)
    seconds = {
        "through_p50_ms": statistics.median(through for through, _ in counted),
        "direct_p50_ms": statistics.median(direct for _, direct in counted),
        "added_p50_ms": statistics.median(added),
        "added_p95_ms": added[int(0.95 * len(added))],
    }
    return {"lines": lines} | {name: round(1000 * value, 2) for name, value in seconds.items()}


def start_s(settings: LspSettings, root: Path) -> float:
    """Until the reply to `initialize`."""
    began = time.perf_counter()
    with language_server(root, "--address", settings.address):
        return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--address", default="127.0.0.1:50051")
    parser.add_argument("--lines", type=int, nargs="+", default=[100, 10_000])
    arguments = parser.parse_args()
    settings = LspSettings(address=arguments.address, answer_within_ms=0)
    with tempfile.TemporaryDirectory() as folder:
        print(
            json.dumps({"start_s": round(statistics.median(start_s(settings, Path(folder)) for _ in range(STARTS)), 2)})
        )
        for lines in arguments.lines:
            print(json.dumps(keystrokes(settings, Path(folder), lines)))


if __name__ == "__main__":
    main()
