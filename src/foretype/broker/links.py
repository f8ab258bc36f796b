"""A process's links to all partitions."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Iterator
from functools import partial
from typing import Any

from foretype.broker.link import Link, Member
from foretype.broker.locator import Locator
from foretype.protocol.messages import Message
from foretype.protocol.names import Role, new_name, partition_of
from foretype.startup.settings import ServiceSettings


class Links:
    def __init__(self, settings: ServiceSettings, role: Role, member: Member) -> None:
        self.name = new_name(role)
        self.locator = Locator(settings)
        self._links = [Link(settings, self.locator, self.name, each, member) for each in range(settings.partitions)]

    def __getitem__(self, partition: int) -> Link:
        return self._links[partition]

    def __iter__(self) -> Iterator[Link]:
        return iter(self._links)

    def __len__(self) -> int:
        return len(self._links)

    @property
    def connected(self) -> bool:
        """Whether it has joined any partition."""
        return any(link.connected for link in self._links)

    @property
    def problem(self) -> str:
        """Why it has joined no partition."""
        return next((link for link in self._links if link.has_failed), self._links[0]).problem

    @property
    def isolation(self) -> str:
        return next((link.isolation for link in self._links if link.isolation), "")

    def beside(self, member: str) -> Link:
        """The link to the partition in which a member has this id."""
        return self._links[partition_of(member) % len(self._links)]

    def connected_from(self, partition: int) -> Iterator[Link]:
        """The partition's link, and then the following ones, so that all processes fall back on the same."""
        count = len(self._links)
        return (link for step in range(count) if (link := self._links[(partition + step) % count]).connected)

    def send(self, to: str, message: Message) -> None:
        self.beside(to).send(to, message)

    def id_beside(self, member: str) -> str:
        return self.beside(member).id

    def now(self) -> float:
        """Each partition has a clock of its own, so times that span partitions are on this host's."""
        return time.monotonic()

    async def flush(self) -> None:
        await asyncio.gather(*(link.flush() for link in self._links))

    async def run(self, *companions: Callable[[Link], Coroutine[Any, Any, None]]) -> None:
        """Joins every partition. Each companion runs once for each link, from every joining until it is lost."""
        async with asyncio.TaskGroup() as tasks:
            for link in self._links:
                tasks.create_task(link.run(*(partial(companion, link) for companion in companions)))
