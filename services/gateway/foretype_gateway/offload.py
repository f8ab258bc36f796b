"""Moves work on a large request off the event loop. A keystroke's work stays on it, as a thread would only delay it."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

from foretype.text.tokenizer import TooMuchText, within_allowance

_Result = TypeVar("_Result")
_Arguments = TypeVarTuple("_Arguments")

MAX_INLINE_TOKENIZING = 12_288  # characters that are not cached: about a new window of llama.vim's
MAX_INLINE_PROMPT = 32_768  # characters, cached or not
MAX_INLINE_SIZE = 131_072  # bytes, characters or token ids, for work that is much faster than tokenizing
_LONG_TEXT = 65_536  # characters

# One thread each, so that a burst of large requests neither fills the default pool nor crowds the loop out of the GIL.
_long_texts = ThreadPoolExecutor(1, thread_name_prefix="tokenize-long")
_large_requests = ThreadPoolExecutor(1, thread_name_prefix="large-request")


async def run_tokenizer(characters: int, work: Callable[[], _Result]) -> _Result:
    """`work` may be begun on the loop, and run again on a thread when much of its text turns out to be new."""
    if characters <= MAX_INLINE_PROMPT:
        try:
            return within_allowance(MAX_INLINE_TOKENIZING, work)
        except TooMuchText:
            pass  # what it has tokenized so far stays cached
    # The longest texts have a queue of their own, so that shorter ones do not wait for them.
    executor = _long_texts if characters > _LONG_TEXT else None
    return await asyncio.get_running_loop().run_in_executor(executor, work)


async def offload_if_large(size: int, work: Callable[[*_Arguments], _Result], *arguments: *_Arguments) -> _Result:
    """For parsing, checking, hashing and formatting. `work` must change nothing that other requests use."""
    if size <= MAX_INLINE_SIZE:
        return work(*arguments)
    return await asyncio.get_running_loop().run_in_executor(_large_requests, work, *arguments)
