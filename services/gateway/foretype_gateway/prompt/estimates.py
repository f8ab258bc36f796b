"""Asks an editor's scheduler what its workers have cached, and how much more they could compute in time."""

import asyncio
import time
from itertools import count

from foretype.broker.links import Links
from foretype.protocol.messages import AskEstimate, Estimate, cache_scope
from foretype.protocol.names import partition_for
from foretype.protocol.prompts import hash_prefixes
from foretype_gateway.access.admission import AdmittedRequest
from foretype_gateway.models.availability import Availability

_LEAST_PATIENCE_S = 0.25


def partition_of_editor(admitted: AdmittedRequest, editor: str, partitions: int) -> int:
    """A session's requests all meet one scheduler, whatever their model, so that each can cancel the last."""
    return 0 if partitions == 1 else partition_for((admitted.session or editor).encode(), partitions)


class Estimates:
    def __init__(self, links: Links, availability: Availability, lease_s: float) -> None:
        self._links = links
        self._availability = availability
        self._patience_s = max(lease_s / 8, _LEAST_PATIENCE_S)
        self._questions: dict[str, asyncio.Future[Estimate]] = {}
        self._question_numbers = count()

    async def ask(
        self,
        admitted: AdmittedRequest,
        editor: str,
        revision: str,
        max_tokens: int,
        prompts: list[list[int]],
        by: float,
    ) -> Estimate | None:
        """`by` is on the monotonic clock. None if no scheduler answers, as during a failover."""
        link = next(self._links.connected_from(partition_of_editor(admitted, editor, len(self._links))), None)
        if link is None or not (leader := self._availability.estimator_in(link.partition)):
            return None
        scope = cache_scope(admitted.key.tenant, admitted.scope.cache)
        question = AskEstimate(
            question=str(next(self._question_numbers)),
            gateway=link.id,
            model=admitted.model.name,
            revision=revision,
            priority=admitted.priority,
            seconds=by - time.monotonic(),
            max_tokens=max_tokens,
            prompts=[hash_prefixes(prompt, scope) for prompt in prompts],
        )
        answer: asyncio.Future[Estimate] = asyncio.get_running_loop().create_future()
        self._questions[question.question] = answer
        try:
            link.send(leader, question)
            async with asyncio.timeout(self._patience_s):
                return await answer
        except TimeoutError:
            return None
        finally:
            del self._questions[question.question]

    def on_message(self, estimate: Estimate) -> None:
        answer = self._questions.get(estimate.question)
        if answer and not answer.done():
            answer.set_result(estimate)
