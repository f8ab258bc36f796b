"""The one request path: validate, admit, tokenize, recall what is known, and submit the rest."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from msgspec.structs import replace

from foretype.errors import Fault, RequestError
from foretype.messages import Output, Request, Supersede
from foretype.service import until
from foretype.settings import GatewaySettings
from foretype_gateway import metrics
from foretype_gateway.access import Access, ApiKey
from foretype_gateway.availability import Availability, Revision
from foretype_gateway.choice import Choice
from foretype_gateway.completion import Completion
from foretype_gateway.exchange import Exchange
from foretype_gateway.models import Catalog, Prepared
from foretype_gateway.relay import Relay
from foretype_gateway.request import Chat, CompletionRequest
from foretype_gateway.suggestions import Scope, Suggestions

WRITE_TIMEOUT_S = 30.0  # for a client to take one chunk
_TOKENIZE_INLINE = 8_192  # characters; longer input would hold up other streams, and goes to a thread


class Completer:
    def __init__(self, settings: GatewaySettings) -> None:
        self._settings = settings
        self.catalog = Catalog(settings)
        self.availability = Availability(self.catalog, settings)
        self.relay = Relay(settings, self.availability)
        self.access = Access(settings.api_keys, self.relay.link)
        self._suggestions = Suggestions(settings.type_through_mb << 20)
        self.open_requests = 0
        metrics.OPEN_REQUESTS.set_function(lambda: self.open_requests)

    def problem(self) -> str | None:
        """Why no request would be served now, if none would."""
        if self.relay.draining:
            return "this gateway is shutting down"
        if any(self.availability.revisions.values()):
            return None
        return self.availability.why_unserved(self.catalog.resolve(""))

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
        name = self.catalog.resolve(request.model)
        request.validate(len(self.catalog.models[name][0].vocabulary.pieces))
        request.tenant, request.priority = key.tenant, key.allowed_priority(request.priority)
        exchange.facts.update(model=name, tenant=key.tenant, priority=request.priority.label)
        completion = Completion(exchange.id, exchange.traceparent, name, request.n, request.deadline_ms)
        revision = await self._revision(completion, request)
        created = self.relay.link.cluster_time(completion.began)  # a new gateway knows that clock only now
        async with self.access.within_limits(key):
            prepared = await self._prepare(completion, request, revision)
            if request.session:
                self.relay.tell_scheduler(Supersede(key.tenant, request.session, created))
            try:
                for each in prepared:
                    for number in range(request.n):
                        self._start(
                            completion, request, each, Scope(key.tenant, revision.id, number), revision, created
                        )
                yield completion
            finally:
                for choice in completion.choices:
                    self.relay.withdraw(choice)
                metrics.observe(completion, request.priority)
                exchange.facts.update(vars(completion.usage()))

    async def _revision(self, completion: Completion, request: CompletionRequest) -> Revision:
        """Waits out a failover or this gateway's own start, but not for a model that has long been gone."""
        name, availability = completion.model, self.availability
        affinity = request.session or str(getattr(request.inputs[0], "prefix", request.inputs[0]))[:64]
        try:
            async with asyncio.timeout(completion.seconds_left()):
                await until(lambda: not availability.is_awaited(name))
        except TimeoutError:
            raise completion.deadline_error() from None
        if revision := availability.choose(name, affinity):
            return revision
        raise RequestError(Fault.UNAVAILABLE, availability.why_unserved(name), 1)

    async def _prepare(self, completion: Completion, request: CompletionRequest, revision: Revision) -> list[Prepared]:
        cap = self._settings.max_output_tokens
        default = cap if isinstance(request.inputs[0], Chat) else self._settings.default_max_tokens
        max_tokens = min(default if request.max_tokens is None else request.max_tokens, cap)

        def prepare() -> list[Prepared]:
            return [revision.model.prepare(given, request, max_tokens, revision.context) for given in request.inputs]

        began = time.monotonic()
        prepared = prepare() if request.size <= _TOKENIZE_INLINE else await asyncio.to_thread(prepare)
        completion.tokenize_s = time.monotonic() - began
        return prepared

    def _start(
        self,
        completion: Completion,
        request: CompletionRequest,
        prepared: Prepared,
        scope: Scope,
        revision: Revision,
        created: float,
    ) -> None:
        model, prompt, index = revision.model, prepared.prompt.tokens, len(completion.choices)
        sampling = request.sampling(self._settings.default_temperature)
        if sampling.temperature:
            seed = secrets.randbits(64) if request.seed is None else (request.seed + scope.choice) % 2**64
            sampling = replace(sampling, seed=seed)
        recall = self._suggestions.recall(
            scope, model.vocabulary, prompt, prepared.tail, sampling, request.seed is not None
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
            deadline=created + request.deadline_ms / 1000 if request.deadline_ms else None,
            session=request.session,
            prompt=prompt,
            tail=prepared.tail,
            draft=draft,
            sampling=recall.sampling,
            ending=prepared.ending,
            logprobs=request.logprobs,
            traceparent=completion.traceparent,
        )
        choice = Choice(index, template, model, prepared, request.time_limit_ms / 1000, completion.changed.set)
        completion.choices.append(choice)
        self._suggestions.remember(
            scope, prompt, prepared.tail, recall.sampling, choice.tokens, prepared.ending.max_tokens
        )
        if known and prepared.ending.max_tokens:
            choice.extend(Output(template.attempt, 0, known))
        if choice.finish:
            choice.cached_tokens = choice.prompt_tokens
        else:
            self.relay.submit(choice)
