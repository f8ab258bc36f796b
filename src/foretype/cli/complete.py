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
            raise StartupError(_why_unreachable(address, str(error))) from None
        raise StartupError(str(error)) from None
    print(flush=True)
    if sys.stderr.isatty():
        usage = response.usage
        summary = f"{usage.completion_tokens} tokens in {response.timings.total_ms:.0f} ms"
        print(f"[{summary}; {usage.cached_tokens} of {usage.prompt_tokens} prompt tokens cached]", file=sys.stderr)


def _why_unreachable(address: str, detail: str) -> str:
    """gRPC has one code for all of these, so only its words tell them apart."""
    if "CERTIFICATE_VERIFY_FAILED" in detail:
        return f"the certificate of {address} is not trusted, or has expired; give its authority's file in --tls-ca"
    if "Hostname Verification" in detail or "not in peer certificate" in detail:
        return f"the certificate of {address} is for another name; use that name in --address"
    return f"no gateway answers at {address}; run `foretype up`, or check --address and --tls"
