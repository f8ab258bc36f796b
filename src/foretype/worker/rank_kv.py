"""A further rank's side of hand-offs. It moves its own part of the KV, to or from the same rank of another worker."""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue

from foretype.handoff.config import HandoffConfig
from foretype.handoff.peers import Peers
from foretype.handoff.sender import Sender
from foretype.startup.settings import WorkerSettings, private_folder
from foretype.worker.rank_link import KvCall, OfferKv, PullKv, Reply, ServeKv, WithdrawKv

_TIDY_S = 0.2


class KvService:
    def __init__(
        self, settings: WorkerSettings, config: HandoffConfig, number: int, reply: Callable[[Reply], None]
    ) -> None:
        self._settings = settings
        self._config = config
        self._port = settings.handoff_port and settings.handoff_port + number  # 0 means any free one
        self._reply = reply
        self._peers = Peers(config)

    def serve(self, calls: SimpleQueue[KvCall]) -> None:
        while True:
            with suppress(Empty):
                call = calls.get(timeout=_TIDY_S)
                try:
                    self._handle(call)
                except Exception as error:  # the caller decides what a failure means
                    self._reply(Reply(call.number, error=str(error) or type(error).__name__))
            self._peers.forget_the_gone()

    def _handle(self, call: KvCall) -> None:
        match call.request:
            case ServeKv():
                host, run_dir = self._settings.handoff_host, private_folder(self._settings.run_dir)
                self._sender = Sender(self._config, host, self._port, run_dir, lambda _: None)
                self._reply(Reply(call.number, self._sender.address))
            case OfferKv(blocks, transfer):
                self._sender.offer(blocks, transfer)
                self._reply(Reply(call.number))
            case WithdrawKv(transfer):
                self._sender.withdraw(transfer)
                self._reply(Reply(call.number))
            case PullKv(address, transfer, first_block, targets):
                pull = self._peers.pull(address, transfer, first_block, targets)
                pull.add_done_callback(partial(self._on_pulled, call.number))

    def _on_pulled(self, number: int, pull: Future[str]) -> None:
        error = pull.exception()
        self._reply(Reply(number, error=(str(error) or type(error).__name__) if error else ""))
