// JSON-RPC with a child process, framed as the Language Server Protocol frames it.

const { spawn } = require("node:child_process");
const { homedir } = require("node:os");

const END_OF_HEADERS = "\r\n\r\n";

class Connection {
  #child;
  #unread = Buffer.alloc(0);
  #lastId = 0;
  #awaited = new Map();
  isOpen = true;

  // onEnd gets an Error, once, unless close() was called.
  constructor(program, args, onNotification, onEnd) {
    // Not in the project's folder, where Windows would look for the program first.
    this.#child = spawn(program, args, { cwd: homedir(), stdio: ["pipe", "pipe", "ignore"], windowsHide: true });
    this.#child.stdout.on("data", (data) => this.#read(data, onNotification));
    this.#child.stdin.on("error", () => {}); // its exit is reported below
    this.#child.on("error", (error) => this.#end() && onEnd(error));
    this.#child.on("exit", (code, signal) => this.#end() && onEnd(new Error(`it ended with ${signal ?? code}`)));
  }

  notify(method, params) {
    this.#write({ method, params });
  }

  // Gives undefined if the request fails or is cancelled.
  request(method, params, cancellation) {
    if (!this.isOpen) return Promise.resolve(undefined);
    const id = ++this.#lastId;
    this.#write({ id, method, params });
    const listener = cancellation?.onCancellationRequested(() => this.notify("$/cancelRequest", { id }));
    return new Promise((resolve) => this.#awaited.set(id, resolve)).finally(() => listener?.dispose());
  }

  async close() {
    await this.request("shutdown", null); // it sends its last reports
    this.notify("exit", null);
    this.#child.stdin.end();
    this.#end();
  }

  #write(message) {
    const body = JSON.stringify({ jsonrpc: "2.0", ...message });
    if (this.isOpen) this.#child.stdin.write(`Content-Length: ${Buffer.byteLength(body)}${END_OF_HEADERS}${body}`);
  }

  #read(data, onNotification) {
    this.#unread = Buffer.concat([this.#unread, data]);
    for (let end; (end = this.#unread.indexOf(END_OF_HEADERS)) >= 0; ) {
      const start = end + END_OF_HEADERS.length;
      const length = Number(/Content-Length: (\d+)/.exec(this.#unread.toString("ascii", 0, end))[1]);
      if (this.#unread.length < start + length) return;
      const message = JSON.parse(this.#unread.toString("utf8", start, start + length));
      this.#unread = this.#unread.subarray(start + length);
      if (message.method) {
        onNotification(message.method, message.params);
      } else {
        this.#awaited.get(message.id)?.(message.result);
        this.#awaited.delete(message.id);
      }
    }
  }

  // Returns whether it was open until now.
  #end() {
    const wasOpen = this.isOpen;
    this.isOpen = false;
    for (const resolve of this.#awaited.values()) resolve(undefined);
    this.#awaited.clear();
    return wasOpen;
  }
}

module.exports = { Connection };
