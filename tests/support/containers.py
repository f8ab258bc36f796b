"""The Docker engine, and Redis from testcontainers. The GPU bundle has neither library, so both are imported late."""

import os
from contextlib import contextmanager, suppress
from functools import cache

from foretype.startup.network import reserved_port

REDIS_IMAGE = "library/redis:7.0-alpine"  # the oldest that is supported
STAND_INS = "stand-in.invalid/"
IMAGE_PREFIX = os.environ.get("FORETYPE_IMAGE_PREFIX", "")  # read before the tests clear such variables


@cache
def engine():
    """None where no engine answers."""
    try:
        import docker
    except ImportError:
        return None
    with suppress(docker.errors.DockerException, OSError):
        return docker.from_env(timeout=180)


def redis_image():
    """The official image, else a stand-in that has been built, else None."""
    if not engine():
        return None
    names = (IMAGE_PREFIX + REDIS_IMAGE, STAND_INS + REDIS_IMAGE)
    return next(filter(_can_get, names), None)


@contextmanager
def redis_container():
    """Gives the container and its address. The port is on loopback, and stays the same through a restart."""
    from testcontainers.core.config import testcontainers_config
    from testcontainers.core.container import DockerContainer
    from testcontainers.core.wait_strategies import LogMessageWaitStrategy

    if not _can_get(testcontainers_config.ryuk_image):
        testcontainers_config.ryuk_disabled = True  # it only removes the containers of a test run that was killed
    container = DockerContainer(redis_image(), command='redis-server --save "" --appendonly no --protected-mode no')
    with reserved_port() as port:
        container.ports["6379/tcp"] = ("127.0.0.1", port)  # with_bind_ports would publish it on every interface
        with container.waiting_for(LogMessageWaitStrategy("Ready to accept connections").with_poll_interval(0.05)):
            yield container.get_wrapped_container(), f"redis://127.0.0.1:{port}"


def _can_get(image):
    with suppress(OSError):  # as the engine's errors are
        return bool(engine().images.get(image))
    return not image.startswith(STAND_INS) and _can_pull(image)


@cache
def _can_pull(image):
    with suppress(OSError):
        return bool(engine().images.pull(image))
    return False
