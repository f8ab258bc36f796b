"""The attempts that wait for room, in all deployments."""

from sortedcontainers import SortedKeyList

from foretype.startup.settings import SchedulerSettings
from foretype_scheduler import admission
from foretype_scheduler.attempt import Attempt, State
from foretype_scheduler.deployments import Deployment
from foretype_scheduler.outputs import Observer
from foretype_scheduler.routing import Route
from foretype_scheduler.waits import Delay

_NO_DELAY = Delay()


class WaitingRoom:
    """It keeps three things in step: a deployment's backlog, the clocks of its waits, and the order of expiry."""

    def __init__(self, settings: SchedulerSettings, observer: Observer) -> None:
        self._settings = settings
        self._observer = observer
        self._by_expiry = SortedKeyList(key=lambda each: (admission.expires_at(each, settings), each.serial))

    def __len__(self) -> int:
        return len(self._by_expiry)

    def enter(self, attempt: Attempt, deployment: Deployment, now: float) -> None:
        attempt.move_to(State.WAITING)
        self._predict_work(attempt, deployment)
        deployment.backlog.add(attempt)
        deployment.waits.begin(attempt, now)
        self._by_expiry.add(attempt)

    def leave(self, attempt: Attempt, deployment: Deployment, now: float, route: Route | None = None) -> None:
        """Call it just before an attempt takes this `route`, or ends without one. It need not have entered.

        With a route, its tenant is charged for it.
        """
        waited = _NO_DELAY
        if attempt.state is State.WAITING:
            deployment.backlog.remove(attempt, served_at=now if route else None)
            self._by_expiry.remove(attempt)
            waited = deployment.waits.end(attempt, now)
            attempt.waited_for = waited.main_cause
        elif route:
            deployment.backlog.charge(attempt.request, route.uncached_tokens + attempt.expected_steps, now)
        self._observer.on_wait_ended(attempt, waited)

    def first_expired(self, now: float) -> Attempt | None:
        first: Attempt | None = self._by_expiry[0] if self._by_expiry else None
        return first if first and admission.expires_at(first, self._settings) <= now else None

    def _predict_work(self, attempt: Attempt, deployment: Deployment) -> None:
        """The backlog needs an attempt's cost before its route is chosen, so assume the best cache hit."""
        if holders := deployment.decoders.best_holders(attempt):
            attempt.uncached_tokens = deployment.decoders.uncached_tokens(attempt, holders[0])
        else:
            attempt.uncached_tokens = attempt.request.length
        has_long_tail = attempt.uncached_tokens > self._settings.direct_tail_tokens
        if deployment.prefillers.accepting:
            attempt.needs_prefill = has_long_tail or self._settings.disaggregation == "always"
