// Calls to the gateway. The paths are relative, so that the page works under a proxy's prefix.
"use strict";

/** Fails only with a message that is fit to show. */
async function call(path, body, options = {}) {
  const key = $("key").value.trim();
  if (/[^ -~]/.test(key)) throw new Error("That API key has a character that cannot be sent. Paste it again.");
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const request = { headers, ...(body && { method: "POST", body: JSON.stringify(body) }), ...options };
  const response = await fetch(path, request).catch(() => {
    throw new Error("The server cannot be reached. Check that Foretype is running, and your connection.");
  });
  const reply = await response.json().catch(() => null);
  if (response.ok && (reply?.choices || reply?.data)) return reply;
  if (response.status === 401) {
    $("key-field").hidden = false;
    throw new Error(key ? "That API key was not accepted." : "This server needs an API key. Enter one above.");
  }
  if (typeof reply?.error?.message === "string") throw new Error(`The server says: ${reply.error.message}`);
  throw new Error(`A proxy answered in Foretype’s place (HTTP ${response.status}). Foretype may be starting or down.`);
}

/** Counts toward the acceptance metrics. A lost report is not worth troubling the user with. */
function report(id, outcome, details = {}) {
  call("v1/reports", { id, outcome, ...details }, { keepalive: true }).catch(() => {});
}

/** Has one request open at most, and shows that in `status`. */
class Asker {
  #status;
  #open = null;

  constructor(status) {
    this.#status = status;
  }

  cancel() {
    this.#open?.abort();
    this.#say("");
  }

  /** Gives null if the request failed or was overtaken. */
  async ask(fields, ifEmpty) {
    this.cancel();
    const { signal } = (this.#open = new AbortController());
    const body = { model: $("model").value, token_healing: $("healing").checked, ...fields };
    const began = performance.now();
    this.#say("Asking…", true);
    try {
      const reply = await call("v1/completions", body, { signal });
      if (signal.aborted) return null;
      showProblem("");
      addToHistory(reply, performance.now() - began);
      this.#say(reply.choices[0].text ? "" : ifEmpty);
      return reply;
    } catch (error) {
      if (signal.aborted) return null;
      showProblem(error.message);
      this.#say("");
      return null;
    }
  }

  #say(text, isBusy = false) {
    this.#status.textContent = text;
    this.#status.classList.toggle("busy", isBusy);
  }
}
