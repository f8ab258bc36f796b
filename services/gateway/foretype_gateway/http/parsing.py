"""Reads JSON bodies. Null means absent, and 3.0 means 3, as plug-ins in many languages write them so."""

import json
from typing import Any, TypeVar

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError
from msgspec import Struct

from foretype.protocol.errors import Fault, RequestError, invalid
from foretype.text.unicode import decode_leniently, fix_surrogates
from foretype_gateway.timeouts import SharedTimeout
from foretype_gateway.validation import MAX_BODY_BYTES, MAX_ITEMS, check_size

MAX_STRUCTURES = 1 << 15  # arrays, objects and strings in a body
_READ_TIMEOUT_S = 30.0

_SomeBody = TypeVar("_SomeBody", bound=Struct)


class BodyReader:
    def __init__(self) -> None:
        self._timeout = SharedTimeout(_READ_TIMEOUT_S)

    async def read(self, http: web.Request) -> bytes:
        try:
            if (http.content_length or 0) <= MAX_BODY_BYTES:
                with self._timeout:
                    return await http.read()
        except web.HTTPRequestEntityTooLarge:
            pass
        except (web.RequestPayloadError, HttpProcessingError):
            raise invalid("the body's transfer or content encoding is broken") from None
        except TimeoutError:
            raise invalid(f"the body did not arrive whole within {_READ_TIMEOUT_S:g} s") from None
        raise RequestError(Fault.TOO_LARGE, f"the body is larger than the limit of {MAX_BODY_BYTES} bytes")


def parse_json(data: bytes, kind: type[_SomeBody]) -> _SomeBody:
    return convert_fields(read_fields(data), kind)


def read_fields(data: bytes) -> dict[str, Any]:
    _check_item_counts(data)
    try:
        fields = _decode_json(data)
    except (msgspec.DecodeError, ValueError, RecursionError):
        fields = _decode_leniently(data)
    if not isinstance(fields, dict):
        raise invalid("the body must be a JSON object")
    return without_nulls(fields)


def without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def convert_fields(fields: dict[str, Any], kind: type[_SomeBody]) -> _SomeBody:
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        raise invalid(str(error).replace("$.", "")[-200:]) from None


def _number(text: str) -> int | float:
    value = float(text)
    return int(value) if value.is_integer() and abs(value) < 2**64 else value


_decode_json = msgspec.json.Decoder(float_hook=_number).decode


def _decode_leniently(data: bytes) -> Any:
    """Plug-ins cut text in the middle of an emoji, which msgspec refuses. A NaN gets an error that names its field."""
    try:
        fields = json.loads(decode_leniently(data).removeprefix("\ufeff"), parse_float=_number)
        return json.loads(fix_surrogates(json.dumps(fields, ensure_ascii=False)))
    except (ValueError, RecursionError) as error:
        raise invalid(f"the body is not valid JSON: {error}") from None


def _check_item_counts(data: bytes) -> None:
    """The JSON parser holds the GIL, for a time that grows with the number of values, so that number is limited."""
    if len(data) <= MAX_STRUCTURES:
        return
    # With the escapes removed, the quotes split the body into what is outside strings and inside them, in turn.
    parts = data.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"', 2 * MAX_STRUCTURES)
    outside_strings = b"".join(parts[::2])
    structures = len(parts) // 2 + outside_strings.count(b"[") + outside_strings.count(b"{")
    if structures >= MAX_STRUCTURES:
        raise invalid(f"the body has too many arrays, objects and strings; the limit is {MAX_STRUCTURES}")
    check_size("the number of values in the body", outside_strings.count(b","), MAX_ITEMS)
