"""The Python client, over gRPC.

    with Client() as client:
        print(client.complete("def fibonacci(n):", max_tokens=32).text)

Options are the fields of CompleteRequest in completion.proto. A failure raises ForetypeError.
"""

from foretype.client.channel import DEFAULT_ADDRESS
from foretype.client.clients import AsyncClient, Client
from foretype.client.documents import AsyncDocument, Document
from foretype.client.requests import Options, Outcome
from foretype.client.results import Choice, Completion, ForetypeError

__all__ = [
    "DEFAULT_ADDRESS",
    "AsyncClient",
    "AsyncDocument",
    "Choice",
    "Client",
    "Completion",
    "Document",
    "ForetypeError",
    "Options",
    "Outcome",
]
