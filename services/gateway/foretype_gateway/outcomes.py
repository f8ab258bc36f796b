"""How every request ends, on either protocol."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager

from foretype.errors import Fault, RequestError
from foretype_gateway import metrics

log = logging.getLogger("foretype.gateway")


@contextmanager
def counted(protocol: str) -> Iterator[None]:
    """Counts the outcome. A bug becomes a RequestError, so that its text reaches the log and not the client."""
    outcome = "ok"
    try:
        yield
    except RequestError as error:
        outcome = error.fault
        raise
    except (asyncio.CancelledError, ConnectionError, TimeoutError):  # the client left, or stopped reading
        outcome = "cancelled"
        raise
    except Exception:
        outcome = Fault.INTERNAL
        log.exception("a request failed")
        raise RequestError(Fault.INTERNAL, "internal error; the gateway's log has the cause") from None
    finally:
        metrics.REQUESTS.labels(protocol, outcome).inc()
