"""Downloads from the model hub."""

import logging
import time
from collections.abc import Iterator
from pathlib import Path

from foretype.protocol.errors import StartupError

log = logging.getLogger(__name__)

_PAUSES_S = (1, 2, 4)  # between tries, after a fault that may pass


def download(model: str, revision: str | None, names: list[str]) -> Path:
    """Those of the named files that the model has. Returns their folder, which is named after the commit."""
    from huggingface_hub import snapshot_download  # slow to import, and a folder does not need it

    pauses = iter(_PAUSES_S)
    while True:
        try:
            return Path(snapshot_download(model, revision=revision, allow_patterns=names))
        except Exception as error:  # the hub's errors share no base class
            causes = list(_causes(error))
            if refusal := _lasting_refusal(model, revision, causes):
                raise StartupError(f"cannot fetch {model}: {refusal}") from None
            reason = " ".join(str(causes[-1]).split())[:200] or type(causes[-1]).__name__
            if (pause_s := next(pauses, None)) is None:
                raise StartupError(f"cannot fetch {model}; check the network and HF_ENDPOINT ({reason})") from None
            log.warning("cannot fetch %s (%s); trying again in %d s", model, reason, pause_s)
            time.sleep(pause_s)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """The hub's library wraps most faults in one that says only that the files are not in its cache."""
    while error:
        yield error
        error = error.__cause__


def _lasting_refusal(model: str, revision: str | None, causes: list[BaseException]) -> str | None:
    from huggingface_hub import constants, errors

    for cause in causes:
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if isinstance(cause, errors.GatedRepoError):
            return "it is gated; accept its terms on the hub, and set HF_TOKEN to a token of that account"
        if isinstance(cause, errors.RevisionNotFoundError):
            return f"it has no revision {revision!r}"
        if isinstance(cause, errors.RepositoryNotFoundError) or status == 404:
            return "the hub shows no such model; check the spelling in --model, or set HF_TOKEN if it is private"
        if status in (401, 403):
            return f"the hub denies access (status {status}); set HF_TOKEN to a token that may read it"
        if isinstance(cause, errors.HFValidationError):
            return "that is neither a folder nor a hub name such as OWNER/NAME; check --model"
    if constants.HF_HUB_OFFLINE:
        return f"HF_HUB_OFFLINE is set, and {model} is not in the hub's cache"
    return None
