"""An editor's side of the Language Server Protocol, for a real `foretype lsp`."""

import json
import os
import re
import subprocess
import sys
import threading
from concurrent.futures import Future
from contextlib import contextmanager

ENCODINGS = {"utf-8": ("utf-8", 1), "utf-16": ("utf-16-le", 2), "utf-32": ("utf-32-le", 4)}
INVOKED, AUTOMATIC = 1, 2


def length_in(encoding, text):
    codec, width = ENCODINGS[encoding]
    return len(text.encode(codec, "surrogatepass")) // width


def place_of(text, offset, encoding="utf-16"):
    *above, line = re.split(r"\r\n|\r|\n", text[:offset])
    return {"line": len(above), "character": length_in(encoding, line)}


class EditorFile:
    def __init__(self, client, uri, text, language):
        self._client, self.uri, self.text = client, uri, text.replace("▮", "")
        self.cursor = text.index("▮") if "▮" in text else len(text)
        self.identity = {"uri": uri, "version": 1}
        client.notify("textDocument/didOpen", textDocument=self.identity | {"languageId": language, "text": self.text})

    def edit(self, start, end, text):
        span = {"start": self.place_of(start), "end": self.place_of(end)}
        self.text, self.cursor = self.text[:start] + text + self.text[end:], start + len(text)
        self.send_change({"range": span, "text": text})

    def set_text(self, text):
        self.text = text
        self.send_change({"text": text})

    def insert(self, text):
        self.edit(self.cursor, self.cursor, text)

    def ask(self, trigger=AUTOMATIC):
        return self._client.request("textDocument/inlineCompletion", context={"triggerKind": trigger}, **self.here)

    def ask_for_menu(self):
        return self._client.request("textDocument/completion", **self.here)

    def items(self, trigger=AUTOMATIC):
        return self.ask(trigger).result(60)["items"]

    def suggestion(self, trigger=AUTOMATIC):
        return "".join(item["insertText"] for item in self.items(trigger))

    def close(self):
        self._client.notify("textDocument/didClose", textDocument={"uri": self.uri})

    @property
    def here(self):
        return {"textDocument": {"uri": self.uri}, "position": self.place_of(self.cursor)}

    def place_of(self, offset):
        return place_of(self.text, offset, self._client.encoding)

    def send_change(self, change):
        self.identity["version"] += 1
        self._client.notify("textDocument/didChange", textDocument=self.identity, contentChanges=[change])


class LanguageClient:
    def __init__(self, process, root, encoding):
        self.process, self.root, self.encoding = process, root, encoding
        self.capabilities = None  # the server's
        self.warnings = []
        self.stray_output = b""
        self._replies = []
        self.reader = threading.Thread(target=self._read, daemon=True)
        self.reader.start()

    def notify(self, method, **params):
        self.send(json.dumps({"jsonrpc": "2.0", "method": method, "params": params}).encode())

    def request(self, method, **params):
        """The future has the reply's result, or else its error."""
        reply = Future()
        reply.id = len(self._replies)
        self._replies.append(reply)
        self.send(json.dumps({"jsonrpc": "2.0", "id": reply.id, "method": method, "params": params or None}).encode())
        return reply

    def send(self, body):
        self.process.stdin.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
        self.process.stdin.flush()

    def open(self, name, text, language="python"):
        """▮ marks the cursor. Without one it is at the end."""
        return EditorFile(self, (self.root / name).as_uri(), text, language)

    def execute(self, command, arguments=(), **_):
        return self.request("workspace/executeCommand", command=command, arguments=list(arguments)).result(60)

    def status(self):
        return self.execute("foretype.status")

    def _read(self):
        output = self.process.stdout
        while line := output.readline():
            if not (length := re.fullmatch(rb"Content-Length: (\d+)\r\n", line)):
                self.stray_output += line
                continue
            while output.readline().strip():
                pass
            message = json.loads(output.read(int(length[1])))
            if "id" in message:
                self._replies[message["id"]].set_result(message.get("error") or message.get("result"))
            elif message["params"]["type"] < 3:
                self.warnings.append(message["params"]["message"])


@contextmanager
def language_server(root, *flags, options=None, variables=None, encoding="utf-16", inline=True, python=()):
    """It must end in order, having written nothing but the protocol."""
    command = [sys.executable, *(python or ("-m", "foretype")), "lsp", *map(str, flags)]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=os.environ | (variables or {})) as process:
        try:
            client = LanguageClient(process, root, encoding)
            abilities = {"general": {"positionEncodings": [encoding]}}
            abilities["textDocument"] = {"inlineCompletion" if inline else "completion": {}}
            params = {"processId": None, "rootUri": root.as_uri(), "initializationOptions": options}
            client.capabilities = client.request("initialize", capabilities=abilities, **params).result(60)[
                "capabilities"
            ]
            client.notify("initialized")
            yield client
            assert client.request("shutdown").result(60) is None
            client.send(b'{"jsonrpc": "2.0", "method": "exit"}')
            assert process.wait(60) == 0
            client.reader.join()
            assert not client.stray_output
        finally:
            process.kill()
