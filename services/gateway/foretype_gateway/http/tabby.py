"""What the plug-ins of Tabby send and need. Their completions come to /v1/completions, and get OpenAI's reply."""

import os
import platform
from typing import Literal

from msgspec import Struct

from foretype.protocol.request import Outcome
from foretype.protocol.status import THIS_VERSION
from foretype.text.infill import ContextFile, Infill
from foretype_gateway.http.adapter import Json
from foretype_gateway.request import LIVE_EDITOR_MS, PluginTraits
from foretype_gateway.validation import check_counts

# They can send neither of the two.
PLUGIN = PluginTraits(default_min_confidence=0.3, default_answer_within_ms=LIVE_EDITOR_MS, replaces_closers=True)


class _Snippet(Struct):
    filepath: str | None = None
    body: str | None = None


class Segments(Struct):
    prefix: str
    suffix: str | None = None
    filepath: str | None = None
    declarations: list[_Snippet] | None = None
    relevant_snippets_from_changed_files: list[_Snippet] | None = None
    relevant_snippets_from_recently_opened_files: list[_Snippet] | None = None

    def infill(self, path: str) -> Infill:
        best_first = [
            *(self.declarations or ()),
            *(self.relevant_snippets_from_changed_files or ()),
            *(self.relevant_snippets_from_recently_opened_files or ()),
        ]
        check_counts(files=len(best_first))
        files = [ContextFile(snippet.filepath or "", snippet.body or "") for snippet in reversed(best_first)]
        return Infill(self.prefix, self.suffix or "", files, self.filepath or path)


class Event(Struct):
    type: Literal["view", "select", "dismiss"]
    completion_id: str
    choice_index: int | None = None

    @property
    def outcome(self) -> Outcome:
        return {"view": Outcome.SHOWN, "select": Outcome.ACCEPTED, "dismiss": Outcome.DISMISSED}[self.type]


def health_fields() -> Json:
    """The plug-ins need these to be there. The route takes no key, so they name neither a model nor a card."""
    build = {"build_date": "", "build_timestamp": "", "git_sha": "", "git_describe": f"foretype-{THIS_VERSION.release}"}
    machine: Json = {"arch": platform.machine(), "cpu_info": "", "cpu_count": os.cpu_count(), "cuda_devices": []}
    return {"model": "foretype", "device": "remote", "version": build} | machine
