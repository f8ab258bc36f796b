"""Runs a service whose forward pass misbehaves. Usage: doctored_worker.py MODE PYTHON -P -m foretype SERVICE

slow    every step takes 20 ms longer, so that tests can act in mid-stream
poison  as slow, and a step that holds the token POISON kills the process
hang    as slow, and a step that holds the token POISON never ends
greedy  as slow, and a step that holds the token POISON runs out of memory
clumsy  as slow, and every hand-off raises an error that nothing expects, in its exchange or before it by turns
ahead   as slow, and each step is planned before the last is collected, as on a GPU
full    as slow, and a decode worker never has room for what waits
"""

import itertools
import os
import sys
import threading
import time

POISON = 701


def wrapper(mode):
    return sys.executable, __file__, mode


if __name__ == "__main__":
    from foretype.cli.main import main
    from foretype.kernels.cpu.backend import CpuBackend

    mode, forward = sys.argv[1], CpuBackend.forward

    def misbehave(self, spans, requests=()):
        time.sleep(0.02)
        if mode in ("poison", "hang", "greedy") and any(POISON in span.tokens for span in spans):
            if mode == "greedy":
                raise MemoryError
            os._exit(1) if mode == "poison" else threading.Event().wait()
        return forward(self, spans, requests)

    if mode == "clumsy":
        from foretype.handoff import receiver
        from foretype.handoff.peers import Peers

        pull, turns = Peers.pull, itertools.count()
        Peers.pull = lambda *arguments: pull(*arguments) if next(turns) % 2 else {}["unexpected"]
        assert receiver._exchange
        receiver._exchange = lambda *_: {}["unexpected"]

    if mode == "ahead":
        from runners import OverlappingRunner

        from foretype.runner import cpu

        class Ahead(OverlappingRunner, cpu.CpuRunner):
            pass

        cpu.CpuRunner = Ahead

    if mode == "full":
        from foretype_decode.role import DecodeRole

        DecodeRole.admit = lambda _: None

    CpuBackend.forward = misbehave
    sys.argv = ["foretype", sys.argv[-1]]
    main()
