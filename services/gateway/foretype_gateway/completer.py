"""The one request path: validate, admit, find the editor, tokenize, recall what is known, and submit the rest."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass

from msgspec.structs import replace

from foretype.protocol.errors import Fault, RequestError
from foretype.protocol.messages import Output, Request, Supersede
from foretype.startup.service import until
from foretype.startup.settings import GatewaySettings
from foretype.text.anchors import Cut
from foretype.text.infill import Infill
from foretype_gateway import metrics
from foretype_gateway.access import Access, ApiKey
from foretype_gateway.availability import Availability, Revision
from foretype_gateway.choice import Choice
from foretype_gateway.completion import Completion
from foretype_gateway.editors import Editors, Place, Sighting
from foretype_gateway.exchange import Exchange
from foretype_gateway.models import Catalog, Prepared
from foretype_gateway.relay import Relay
from foretype_gateway.request import Chat, CompletionRequest, Input
from foretype_gateway.suggestions import Scope, Suggestions
from foretype_gateway.tokenizing import tokenized

WRITE_TIMEOUT_S = 30.0  # for a client to take one chunk


@dataclass
class _Keystroke:
    """A request, once its editor is known."""

    inputs: list[Input]  # with laid-out prompts taken apart
    place: Place
    revision: Revision
    cut: Cut | None
    digest: bytes
    is_repeat: bool


class Completer:
    def __init__(self, settings: GatewaySettings) -> None:
        self._settings = settings
        self.catalog = Catalog(settings)
        self.availability = Availability(self.catalog, settings, lambda: self.relay.link.problem)
        self._editors = Editors(settings.editor_memory_mb << 20)
        self._suggestions = Suggestions(settings.type_through_mb << 20)
        self.relay: Relay = Relay(
            settings, self.availability, self._editors, self._suggestions, lambda: self.access.problem
        )
        self.access: Access = Access(settings.api_keys, self.relay.link)
        self.open_requests = 0
        metrics.OPEN_REQUESTS.set_function(lambda: self.open_requests)

    def problem(self, name: str | None = None) -> str | None:
        """Why no request for this model, or for any, would be served now."""
        if self.relay.draining:
            return "this gateway is shutting down"
        revisions = self.availability.revisions
        if revisions[name] if name else any(revisions.values()):
            return None
        return self.availability.why_unserved(name or self.catalog.resolve(""))

    @contextmanager
    def slot(self) -> Iterator[None]:
        """Taken before a request's body is read, so that the limit bounds memory too."""
        if self.open_requests >= self._settings.max_open_requests:
            raise RequestError(
                Fault.OVERLOADED, f"this gateway has its limit of {self.open_requests} requests open", 0.5
            )
        self.open_requests += 1
        try:
            yield
        finally:
            self.open_requests -= 1

    @asynccontextmanager
    async def complete(self, request: CompletionRequest, key: ApiKey, exchange: Exchange) -> AsyncIterator[Completion]:
        """Leaving the block, in whatever way, stops whatever is still running."""
        name = self.catalog.resolve(request.model, request.model_is_a_hint)
        request.validate(len(self.catalog.models[name][0].vocabulary.pieces))
        request.tenant, request.priority = key.tenant, key.allowed_priority(request.priority)
        exchange.facts.update(model=name, tenant=key.tenant, priority=request.priority.label)
        completion = Completion(exchange.id, exchange.traceparent, name, request.n, request.time_allowed_ms)
        await self._wait_until_served(completion)
        created = self.relay.link.cluster_time(completion.began)  # a new gateway knows that clock only now
        async with self.access.within_limits(key, request.session):
            keystroke = await self._recognize(completion, request, key)
            completion.context = keystroke.revision.context
            prepared = await self._prepare(completion, request, keystroke)
            if isinstance(keystroke.inputs[0], Infill):
                # Only now, in the order of submission, so that the one that does the work is not the repeat.
                keystroke.is_repeat |= keystroke.place.asked == keystroke.digest
                keystroke.place.asked = keystroke.digest
            if request.session:
                self.relay.tell_scheduler(Supersede(key.tenant, request.session, created))
            try:
                for each in prepared:
                    for number in range(request.n):
                        self._start(completion, request, keystroke, each, number, created)
                yield completion
            finally:
                for choice in completion.choices:
                    self.relay.withdraw(choice)
                metrics.observe(completion, request.priority)
                exchange.facts.update(completion.record())
                if completion.was_superseded:
                    exchange.facts["outcome"] = "cancelled"

    async def _wait_until_served(self, completion: Completion) -> None:
        """Waits out a failover or this gateway's own start, but not for a model that has long been gone."""
        try:
            async with asyncio.timeout(completion.seconds_left()):
                await until(lambda: not self.availability.is_awaited(completion.model))
        except TimeoutError:
            raise completion.deadline_error() from None
        if not self.availability.revisions[completion.model]:
            raise RequestError(Fault.UNAVAILABLE, self.availability.why_unserved(completion.model), 1)

    async def _recognize(self, completion: Completion, request: CompletionRequest, key: ApiKey) -> _Keystroke:
        name = completion.model
        model, roaming = self.catalog.models[name][0], self.relay.roaming
        inputs = model.take_apart(request)
        owner = (name, key.tenant) if request.session else (name, key.tenant, key.digest.hex())
        sighting = Sighting(owner, request.session, inputs[0])
        elsewhere, is_repeat = await roaming.fetch(sighting)
        await self._wait_until_served(completion)  # again, as a failover may have begun while Redis was being asked
        is_window = len(inputs) == 1 and isinstance(inputs[0], Infill)
        anchored = is_window and self._settings.anchoring and request.anchoring and not request.echo
        place, cut = self._editors.visit(sighting, anchored, elsewhere)
        roaming.claim(sighting)
        revision = self.availability.choose(name, place.editor, place.revision)
        place.revision = revision.id
        if revision.model is not model and (own := revision.model.take_apart(request)) != inputs:
            inputs, cut = own, None  # these weights have other markers
        return _Keystroke(inputs, place, revision, cut, sighting.digest, is_repeat and is_window)

    async def _prepare(
        self, completion: Completion, request: CompletionRequest, keystroke: _Keystroke
    ) -> list[Prepared]:
        cap = self._settings.max_output_tokens
        default = cap if isinstance(request.inputs[0], Chat) else self._settings.default_max_tokens
        max_tokens = min(default if request.max_tokens is None else request.max_tokens, cap)
        model, context = keystroke.revision.model, keystroke.revision.context

        def prepare() -> list[Prepared]:
            request.logit_bias = model.biases(request)
            return [model.prepare(given, request, max_tokens, context, keystroke.cut) for given in keystroke.inputs]

        began = time.monotonic()
        prepared = await tokenized(request.size, prepare)
        completion.tokenize_s = time.monotonic() - began
        return prepared

    def _start(
        self,
        completion: Completion,
        request: CompletionRequest,
        keystroke: _Keystroke,
        prepared: Prepared,
        number: int,
        created: float,
    ) -> None:
        place, revision = keystroke.place, keystroke.revision
        scope = Scope(request.tenant, revision.id, number)
        model, prompt, index = revision.model, prepared.prompt.tokens, len(completion.choices)
        sampling = request.sampling(self._settings.default_temperature)
        if sampling.temperature:
            seed = secrets.randbits(64) if request.seed is None else (request.seed + scope.choice) % 2**64
            sampling = replace(sampling, seed=seed)
        recall = self._suggestions.recall(
            scope, model.vocabulary, prompt, prepared.tail, sampling, request.seed is not None, place.suggestions
        )
        known, draft = recall.known, prepared.draft
        if request.logprobs is not None and known:  # those are not remembered
            known, draft = [], known
        elif recall.likely and not request.prediction:
            draft = model.guess_tokens(recall.likely)

        assert request.priority is not None
        template = Request(
            attempt=f"{completion.id}.{index}",
            gateway="",
            epoch="",
            model=model.name,
            revision=revision.id,
            tenant=scope.tenant,
            priority=request.priority,
            created=created,
            deadline=created + request.time_allowed_ms / 1000 if request.time_allowed_ms else None,
            session=request.session,
            editor=place.editor,
            repeat=keystroke.is_repeat,
            prompt=prompt,
            tail=prepared.tail,
            stem=prepared.stem,
            draft=draft,
            sampling=recall.sampling,
            stopping=prepared.stopping,
            logprobs=request.logprobs,
            score_prompt=request.scores_prompt,
            traceparent=completion.traceparent,
        )
        choice = Choice(index, template, model, prepared, request.time_limit_ms / 1000, completion.changed.set)
        completion.choices.append(choice)
        choice.suggestion = self._suggestions.remember(
            scope, prompt, prepared.tail, recall.sampling, choice.tokens, prepared.stopping.max_tokens
        )
        place.note_suggestion(choice.suggestion.key)
        if known and prepared.stopping.max_tokens:
            choice.extend(Output(template.attempt, 0, known, forced=recall.forced))
        if choice.finish:
            choice.cached_tokens = choice.prompt_tokens
        else:
            self.relay.submit(choice)
