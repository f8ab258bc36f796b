"""Prometheus metrics of what each API key uses. Their labels come from the keys file, and are bounded."""

import time
from collections import OrderedDict
from collections.abc import Iterable

from prometheus_client import Counter, Gauge

from foretype.keys.file import ApiKey
from foretype.protocol.errors import Fault
from foretype.protocol.request import Outcome

OTHERS = "(others)"  # the label of whatever is beyond a limit of labels
ACTIVE_S = 60.0
MOST_ACTIVE_EDITORS = 100_000

_LABELS = ["tenant", "key"]
_REQUESTS = Counter("foretype_usage_requests", "Requests: ok, cancelled, refused or failed.", [*_LABELS, "outcome"])
_TOKENS = Counter(
    "foretype_usage_tokens", "Tokens: prompt, of those cached, completion, and background.", [*_LABELS, "kind"]
)
_SUGGESTIONS = Counter("foretype_usage_suggestions", "Shown, accepted or dismissed.", [*_LABELS, "outcome"])
_ACCEPTED_CHARACTERS = Counter("foretype_usage_accepted_characters", "Characters of suggestions accepted.", _LABELS)
_ACTIVE_EDITORS = Gauge("foretype_active_editors", "Editors that have asked within the last minute.", _LABELS)


class KeyUsage:
    """The series of one key, or of several that are counted together. Each starts at 0."""

    def __init__(self, *labels: str) -> None:
        self._requests = {each: _REQUESTS.labels(*labels, each) for each in ("ok", "cancelled", "refused", "failed")}
        self._tokens = {
            kind: _TOKENS.labels(*labels, kind) for kind in ("prompt", "cached", "completion", "background")
        }
        self.suggestions = {outcome: _SUGGESTIONS.labels(*labels, outcome) for outcome in Outcome}
        self.accepted_characters = _ACCEPTED_CHARACTERS.labels(*labels)
        self.active_editors = _ACTIVE_EDITORS.labels(*labels)

    def count_request(self, outcome: str) -> None:
        if outcome not in ("ok", "cancelled"):
            outcome = "failed" if outcome in (Fault.DEADLINE, Fault.UNAVAILABLE, Fault.INTERNAL) else "refused"
        self._requests[outcome].inc()

    def count_tokens(self, prompt: int, cached: int, completion: int) -> None:
        self._tokens["prompt"].inc(prompt)
        self._tokens["cached"].inc(cached)
        self._tokens["completion"].inc(completion)

    def count_background(self, computed: int) -> None:
        self._tokens["background"].inc(computed)


class UsageMetrics:
    """The first `limit` active keys have series of their own. Later ones share their tenant's, for as many tenants."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._by_key: dict[tuple[str, str], KeyUsage] = {}
        self._by_tenant: dict[str, KeyUsage] = {}
        self._editors: OrderedDict[str, tuple[KeyUsage, float]] = OrderedDict()  # with when it last asked

    def start_at_zero(self, keys: Iterable[ApiKey]) -> None:
        """Prometheus's increase() misses whatever a series has counted before its first scrape.

        Taking the keys in the file's order also makes all gateways name the same ones.
        """
        for key in keys:
            if key.state == "active":
                self.of(key)

    def of(self, key: ApiKey) -> KeyUsage:
        labels = key.tenant, key.name
        if own := self._by_key.get(labels):
            return own
        if len(self._by_key) < self._limit:
            own = self._by_key[labels] = KeyUsage(*labels)
            return own
        has_room = key.tenant in self._by_tenant or len(self._by_tenant) < self._limit
        tenant = key.tenant if has_room else OTHERS
        if tenant not in self._by_tenant:
            self._by_tenant[tenant] = KeyUsage(tenant, OTHERS)
        return self._by_tenant[tenant]

    def note_editor(self, name: str, usage: KeyUsage) -> None:
        if name not in self._editors or self._editors[name][0] is not usage:
            self.forget_editor(name)
            usage.active_editors.inc()
        self._editors[name] = usage, time.monotonic()
        self._editors.move_to_end(name)
        if len(self._editors) > MOST_ACTIVE_EDITORS:
            self.forget_editor(next(iter(self._editors)))

    def forget_editor(self, name: str) -> None:
        """Also for one that has moved to another gateway, so that a sum over the gateways counts it once."""
        if name in self._editors:
            usage, _ = self._editors.pop(name)
            usage.active_editors.dec()

    def expire_editors(self) -> None:
        while self._editors:
            name, (_, asked_at) = next(iter(self._editors.items()))
            if time.monotonic() - asked_at < ACTIVE_S:
                return
            self.forget_editor(name)
