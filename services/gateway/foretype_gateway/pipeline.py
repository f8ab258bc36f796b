"""The path that every completion request takes, whichever front end received it."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from typing import Any

from foretype.keys.file import ApiKey
from foretype.keys.scope import Scope
from foretype.protocol.errors import Fault, RequestError
from foretype.protocol.messages import Report
from foretype.protocol.names import partition_for
from foretype.protocol.request import Outcome, Priority
from foretype.startup.service import until
from foretype.startup.settings import GatewaySettings
from foretype.telemetry.tracing import RootSpan
from foretype.text.infill import Cut, Infill
from foretype_gateway.access.authentication import Authenticator
from foretype_gateway.access.call import Call
from foretype_gateway.access.limits import Limits
from foretype_gateway.dispatch.choice import Choice
from foretype_gateway.dispatch.first_attempt import first_attempt
from foretype_gateway.dispatch.member import ClusterMember
from foretype_gateway.dispatch.open_requests import OpenRequest
from foretype_gateway.dispatch.origin import Origin
from foretype_gateway.editors import uptake
from foretype_gateway.editors.recognition import Editors, EditorState, WindowSignature
from foretype_gateway.editors.suggestions import SuggestionMatch, Suggestions, SuggestionScope
from foretype_gateway.offload import offload_if_large, run_tokenizer
from foretype_gateway.prompt.availability import Availability, Revision
from foretype_gateway.prompt.catalog import Catalog
from foretype_gateway.prompt.served_model import TokenizedInput
from foretype_gateway.request import DEFAULT_RANKED_TOKENS, MAX_RANKED_TOKENS, Chat, CompletionRequest
from foretype_gateway.request_log import logged_request
from foretype_gateway.response import accounting
from foretype_gateway.response.completion import Completion
from foretype_gateway.usage import KeyUsage, UsageMetrics

WRITE_TIMEOUT_S = 30.0  # for a client to take one chunk


class Pipeline:
    def __init__(self, settings: GatewaySettings) -> None:
        self._settings = settings
        self.catalog = Catalog(settings)
        self._usage = UsageMetrics(settings.usage_keys)
        self.authenticator = Authenticator(settings.api_keys, self._usage)
        self.availability = Availability(self.catalog, settings, lambda: self.member.links.problem)
        self._editors = Editors(settings.editor_memory_mb << 20)
        self._suggestions = Suggestions(settings.type_through_mb << 20)
        self.member: ClusterMember = ClusterMember(
            settings, self.authenticator, self.availability, self._editors, self._suggestions, self._usage
        )
        self.limits = Limits(settings.max_open_requests, self.member.links, self.authenticator, settings.recovery_s)
        self.acceptance = self.member.acceptance
        self._editor_sync = self.member.editor_sync
        self._dispatcher = self.member.dispatcher

    def new_call(self, protocol: str, peer: str, headers: Mapping[str, Any]) -> Call:
        return Call(self.acceptance.new_request_id(), protocol, peer, headers)

    def problem(self, name: str | None = None) -> str | None:
        """Why no request for this model, or for any, would be served now."""
        if self.member.draining:
            return "this gateway is shutting down"
        revisions = self.availability.revisions
        is_served = bool(revisions[name]) if name else any(revisions.values())
        if is_served:
            return None
        return self.availability.why_unserved(name or self.catalog.resolve(""))

    @contextmanager
    def receive(self, call: Call) -> Iterator[RootSpan]:
        """Goes around all of a completion, from before its body is read: it is logged, authenticated and counted."""
        with logged_request(call, self._usage) as span, self.open_call(call):
            yield span

    @contextmanager
    def open_call(self, call: Call) -> Iterator[ApiKey]:
        """Goes around any call that has a body to read. It holds a slot, is listed, and ends when its key does."""
        key = self.authenticator.authenticate(call)
        with self.limits.slot(key), self.member.open_requests.listing(call):
            yield key

    @asynccontextmanager
    async def complete(self, request: CompletionRequest, call: Call, span: RootSpan) -> AsyncIterator[Completion]:
        """Leaving the block, in whatever way, stops whatever is still running."""
        await self.admit(request, call)
        assert request.priority is not None
        request.id, request.peer, request.traceparent = call.id, call.peer, span.traceparent
        span.attributes.update(model=request.model, priority=request.priority.label)
        try:
            async with self._serve(request, self.member.open_requests.of(call), span) as completion:
                yield completion
        except RequestError as error:
            if error.fault in (Fault.OVERLOADED, Fault.DEADLINE) and self.availability.warnings(request.model):
                message = f"{error}; besides, {self.availability.warnings(request.model)[0]}"
                raise RequestError(error.fault, message, error.retry_after_s) from None
            raise

    async def admit(self, request: CompletionRequest, call: Call) -> None:
        """Checks the request, and fills in what it leaves to its key and to the server."""
        key = call.key
        assert key
        request.model = self.catalog.resolve(request.model, request.model_is_a_hint)
        vocabulary_size = len(self.catalog.models[request.model][0].vocabulary.pieces)
        await offload_if_large(request.size, request.validate, vocabulary_size)
        request.tenant, request.key_name = key.tenant, key.name
        request.scope = Scope.of(key, request.cache_salt)
        request.priority = key.allowed_priority(request.priority)
        for default in (self._settings.min_confidence, key.min_confidence):
            request.default_min_confidence = request.default_min_confidence if default is None else default
        listed = self.member.open_requests.of(call)
        listed.model, listed.priority = request.model, request.priority

    @asynccontextmanager
    async def _serve(
        self, request: CompletionRequest, listed: OpenRequest, span: RootSpan
    ) -> AsyncIterator[Completion]:
        key = listed.key
        usage = self._usage.of(key)
        await self._wait_until_served(request)
        async with self.limits.for_key(key, request.scoped_session, request.seconds_left()):
            editor, revision, cut, prefix = await self._find_editor(request)
            began = time.monotonic()
            inputs = await self._tokenize(request, revision, cut)
            completion = Completion(request, revision, tokenize_s=time.monotonic() - began)
            listed.choices = completion.choices
            if request.priority is Priority.INTERACTIVE and isinstance(request.inputs[0], Infill | str):
                self._usage.note_editor(editor.name, usage)
            if isinstance(request.inputs[0], Infill):
                # Checked after tokenizing, so that of two equal requests the one submitted second is the repeat.
                request.is_repeat |= editor.last_submitted == request.input_digest
                editor.last_submitted = request.input_digest
            origin = self._origin_of(request, editor)
            try:
                for tokenized in inputs:
                    for number in range(1 if request.ranked else request.n):
                        self._start_choice(completion, tokenized, number, editor, origin)
                if request.session and not any(choice.attempts for choice in completion.choices):
                    self._dispatcher.supersede(request.tenant, request.scoped_session, origin)
                with self._following_uptake(completion, editor, prefix, usage):
                    yield completion
            finally:
                for choice in completion.choices:
                    self._dispatcher.withdraw(choice)
                accounting.record(completion, span, usage)

    def _origin_of(self, request: CompletionRequest, editor: EditorState) -> Origin:
        """A session's requests all meet one scheduler, whatever their model, so that each can cancel the last."""
        identity = request.scoped_session or editor.name
        allowed_ms = request.time_allowed_ms
        partition = partition_for(identity.encode(), self._settings.partitions)
        return Origin(partition, request.arrived, allowed_ms / 1000 if allowed_ms else None)

    @contextmanager
    def _following_uptake(
        self, completion: Completion, editor: EditorState, prefix: str, usage: KeyUsage
    ) -> Iterator[None]:
        """Judges the editor's earlier suggestions by this prompt, and keeps this one for reports and later prompts."""
        request = completion.request
        labels = request.model, completion.revisions, request.tenant
        self.acceptance.remember(request.id, *labels, usage, editor.name, completion.lengths)
        if request.ranked or len(request.inputs) > 1 or not isinstance(request.inputs[0], Infill | str):
            yield
            return
        verdicts, editor.pending, is_prefetch = uptake.review(editor.pending, prefix, request.prefetches)
        for request_id, characters in verdicts:
            outcome = Outcome.ACCEPTED if characters else Outcome.DISMISSED
            self.acceptance.report(Report(request_id, request.tenant, outcome, 0, characters, is_inferred=True))
        try:
            yield
        finally:  # some plug-ins hang up once they have enough, and show that
            editor.pending = uptake.remember(editor.pending, request.id, prefix, completion.first_text, is_prefetch)

    async def _wait_until_served(self, request: CompletionRequest) -> None:
        """Waits during a failover or this gateway's own start. A model that has long been gone is refused at once."""
        try:
            async with asyncio.timeout(request.seconds_left()):
                await until(lambda: not self.availability.is_awaited(request.model))
        except TimeoutError:
            raise request.deadline_error() from None
        if not self.availability.revisions[request.model]:
            raise RequestError(Fault.UNAVAILABLE, self.availability.why_unserved(request.model), 1)

    async def _find_editor(self, request: CompletionRequest) -> tuple[EditorState, Revision, Cut | None, str]:
        """The editor, the revision that serves it, where its window is cut, and the text before its cursor.

        Raw fill-in-the-middle prompts in `request.inputs` are replaced by their parsed form.
        """
        model = self.catalog.models[request.model][0]
        owner = [request.model, request.scope.owner]
        inputs = await offload_if_large(request.size, model.parse_raw_fim, request)
        signature = await offload_if_large(request.size, WindowSignature, owner, request.session, inputs[0])
        elsewhere = await self._editor_sync.fetch(signature)
        await self._wait_until_served(request)  # again, as a failover may have begun while Redis was being asked

        is_window = len(inputs) == 1 and isinstance(inputs[0], Infill)
        anchored = is_window and self._settings.anchoring and request.anchoring and not request.echo
        editor, cut = self._editors.visit(signature, anchored, elsewhere.states)
        self._editor_sync.claim(signature, elsewhere)
        revision = self.availability.choose(request.model, editor.name, editor.revision)
        editor.revision = revision.id

        if revision.model is not model:  # its tokenizer may have other markers
            reparsed = await offload_if_large(request.size, revision.model.parse_raw_fim, request)
            if reparsed != inputs:
                inputs = reparsed
                cut = None
        request.inputs = inputs
        request.input_digest = signature.digest
        request.is_repeat = is_window and elsewhere.is_repeat
        return editor, revision, cut, signature.window.prefix

    async def _tokenize(self, request: CompletionRequest, revision: Revision, cut: Cut | None) -> list[TokenizedInput]:
        cap = self._settings.max_output_tokens
        default = cap if isinstance(request.inputs[0], Chat) else self._settings.default_max_tokens
        if request.ranked:
            default, cap = DEFAULT_RANKED_TOKENS, min(cap, MAX_RANKED_TOKENS)
        max_tokens = min(default if request.max_tokens is None else request.max_tokens, cap)
        model = revision.model

        def tokenize() -> list[TokenizedInput]:
            request.logit_bias = model.biases(request)
            return [model.tokenize(given, request, max_tokens, revision.context, cut) for given in request.inputs]

        return await run_tokenizer(request.size, tokenize)

    def _start_choice(
        self, completion: Completion, tokenized: TokenizedInput, number: int, editor: EditorState, origin: Origin
    ) -> None:
        """Starts choice `number` of this input's `n`. It is submitted unless an earlier suggestion answers it all."""
        request = completion.request
        revision = completion.revision
        scope = SuggestionScope(request.scope.cache, revision.id, number)
        prompt = tokenized.prompt.tokens
        sampling = request.seeded_sampling(self._settings.default_temperature, number)
        is_seeded = request.seed is not None
        match = SuggestionMatch(sampling)
        if not request.ranked:
            match = self._suggestions.recall(
                scope, revision.model.vocabulary, prompt, tokenized.tail, sampling, is_seeded, editor.suggestions
            )

        index = len(completion.choices)
        attempt = first_attempt(request, index, tokenized, match, revision, editor.name)
        choice = Choice(
            attempt, origin, revision.model, tokenized, request.time_limit_ms / 1000, completion.changed.set
        )
        completion.add(choice)
        if not request.ranked:
            stopping = tokenized.ending
            logprobs = choice.logprobs if stopping.min_confidence else None
            choice.suggestion = self._suggestions.remember(
                scope, prompt, tokenized.tail, match.sampling, choice.tokens, stopping.max_tokens, logprobs
            )
            editor.note_suggestion(choice.suggestion.key)
        choice.type_through(match)
        if not choice.finish:
            self._dispatcher.submit(choice)
