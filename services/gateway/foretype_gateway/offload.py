"""Where tokenizing runs, so that a long text holds up neither the streams nor a shorter text."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_Result = TypeVar("_Result")

_INLINE = 8_192  # characters
_LONG = 65_536
_long_texts = ThreadPoolExecutor(1, thread_name_prefix="tokenize-long")


async def run_tokenizer(characters: int, work: Callable[[], _Result]) -> _Result:
    if characters <= _INLINE:
        return work()
    return await asyncio.get_running_loop().run_in_executor(_long_texts if characters > _LONG else None, work)
