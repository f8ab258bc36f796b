"""`foretype complete`."""

import sys

import grpc

from foretype.client import Client, ForetypeError, Options
from foretype.protocol.errors import StartupError
from foretype.text.unicode import decode_leniently


def print_completion(client: Client, address: str, text: str, options: Options) -> None:
    prompt = decode_leniently(sys.stdin.buffer.read()) if text == "-" else text
    try:
        for response in client.stream(prompt, **options):
            print(response.text, end="", flush=True)
            if response.HasField("probability"):
                replaces = f"\treplaces {response.replaces}" if response.replaces else ""
                print(f"\t{response.probability:.3g}{replaces}", end="" if response.HasField("usage") else "\n")
    except ForetypeError as error:
        if error.code is grpc.StatusCode.UNAVAILABLE and error.retry_after_s is None:  # not the gateway's own refusal
            raise StartupError(
                f"no gateway answers at {address}; run `foretype up`, or check --address and --tls"
            ) from None
        raise StartupError(str(error)) from None
    print(flush=True)
    if sys.stderr.isatty():
        usage = response.usage
        summary = f"{usage.completion_tokens} tokens in {response.timings.total_ms:.0f} ms"
        print(f"[{summary}; {usage.cached_tokens} of {usage.prompt_tokens} prompt tokens cached]", file=sys.stderr)
