"""Finds a request's editor, on this gateway or another, and follows what becomes of the editor's suggestions."""

from collections.abc import Sequence

from msgspec import Struct

from foretype.protocol.messages import Report
from foretype.protocol.request import Outcome, Priority
from foretype.text.infill import Cut, Infill
from foretype_gateway.acceptance import AcceptanceLedger
from foretype_gateway.access.admission import AdmittedRequest
from foretype_gateway.editors import uptake
from foretype_gateway.editors.recognition import Editors, EditorState, WindowSignature
from foretype_gateway.editors.sync import EditorSync
from foretype_gateway.offload import offload_if_large
from foretype_gateway.request import Input
from foretype_gateway.usage import UsageMetrics


class RecognizedRequest(Struct, frozen=True, kw_only=True):
    admitted: AdmittedRequest
    inputs: Sequence[Input]  # with any prompt that the client laid out itself taken apart
    editor: EditorState  # its memory, which all of its requests share
    cut: Cut | None  # the anchored part of the window; None serves it whole
    prefix: str  # the text before the cursor, with LF
    digest: bytes  # of the first input, salted with its owner
    was_sent_elsewhere: bool  # another gateway has just been sent the same window

    @property
    def has_cursor(self) -> bool:
        return isinstance(self.inputs[0], (Infill, str))

    @property
    def asks_for_a_suggestion(self) -> bool:
        """One that an editor would show at its cursor, so that its next prompts tell whether it was accepted."""
        return len(self.inputs) == 1 and self.has_cursor and not self.admitted.request.ranked


class EditorTracker:
    def __init__(
        self, editors: Editors, sync: EditorSync, acceptance: AcceptanceLedger, usage: UsageMetrics, anchoring: bool
    ) -> None:
        self._editors = editors
        self._sync = sync
        self._acceptance = acceptance
        self._usage = usage
        self._anchoring = anchoring

    async def recognize(self, admitted: AdmittedRequest) -> RecognizedRequest:
        inputs, anchored, signature = await offload_if_large(admitted.size, self._parse_and_sign, admitted)
        elsewhere = await self._sync.fetch(signature)
        editor, cut = self._editors.visit(signature, anchored, elsewhere.states)
        self._sync.claim(signature, elsewhere)
        return RecognizedRequest(
            admitted=admitted,
            inputs=inputs,
            editor=editor,
            cut=cut,
            prefix=signature.window.prefix,
            digest=signature.digest,
            was_sent_elsewhere=elsewhere.is_repeat and _is_window(inputs),
        )

    def note_prompt(self, recognized: RecognizedRequest) -> bool:
        """Counts the editor as active, and judges its earlier suggestions by this prompt.

        Returns whether the prompt is a prefetch: one that only assumes that the last suggestion will be accepted.
        """
        admitted, editor = recognized.admitted, recognized.editor
        if admitted.priority is Priority.INTERACTIVE and recognized.has_cursor:
            self._usage.note_editor(editor.name, self._usage.of(admitted.key))
        if not recognized.asks_for_a_suggestion:
            return False
        review = uptake.review(editor.pending, recognized.prefix, admitted.request.plugin.prefetches)
        editor.pending = review.pending
        for request_id, characters in review.verdicts:
            outcome = Outcome.ACCEPTED if characters else Outcome.DISMISSED
            self._acceptance.report(Report(request_id, admitted.key.tenant, outcome, 0, characters, is_inferred=True))
        return review.is_prefetch

    def note_shown(self, recognized: RecognizedRequest, text: str, is_prefetch: bool) -> None:
        """`text` is what the client has taken. Some plug-ins hang up once they have enough, and show that."""
        if recognized.asks_for_a_suggestion:
            editor, request_id = recognized.editor, recognized.admitted.call.id
            editor.pending = uptake.remember(editor.pending, request_id, recognized.prefix, text, is_prefetch)

    def _parse_and_sign(self, admitted: AdmittedRequest) -> tuple[Sequence[Input], bool, WindowSignature]:
        """The inputs, whether their window is to be anchored, and the hashes by which its editor is looked up."""
        request, model = admitted.request, admitted.model
        inputs = model.parse_raw_fim(request)
        # A plain prompt with a time to aim for is a window too: if its start slid, all of it would never be cached.
        is_timed_text = admitted.answer_within_ms > 0 and len(inputs) == 1 and isinstance(inputs[0], str)
        anchored = self._anchoring and request.anchoring and not request.echo and (_is_window(inputs) or is_timed_text)
        owner = model.name, admitted.scope.owner
        return inputs, anchored, WindowSignature(owner, request.session, inputs[0], anchored)


def _is_window(inputs: Sequence[Input]) -> bool:
    return len(inputs) == 1 and isinstance(inputs[0], Infill)
