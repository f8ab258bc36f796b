// One run of `foretype lsp`, and the documents that it has been given.

const vscode = require("vscode");
const { Connection } = require("./connection");

const SCHEMES = ["file", "untitled", "vscode-notebook-cell"];
const INFO = 3;

class Server {
  #connection;
  #lineEndings = new Map(); // of each document that it has
  #isReady = false;

  constructor(program, options, onEnd) {
    this.#connection = new Connection(program, ["lsp"], showMessage, onEnd);
    const folders = vscode.workspace.workspaceFolders ?? [];
    const params = {
      processId: process.pid,
      clientInfo: { name: vscode.env.appName },
      workspaceFolders: folders.map(({ uri, name }) => ({ uri: uri.toString(), name })),
      capabilities: { textDocument: { inlineCompletion: {} } },
      initializationOptions: options,
    };
    this.ready = this.#connection.request("initialize", params).then(() => {
      this.#connection.notify("initialized", {});
      this.#isReady = true;
    });
  }

  get isRunning() {
    return this.#connection.isOpen;
  }

  close() {
    return this.#connection.close();
  }

  execute(command, args = []) {
    return this.#connection.request("workspace/executeCommand", { command, arguments: args });
  }

  didFocus({ document, selection }) {
    if (this.#open(document)) this.#connection.notify("textDocument/didFocus", placeOf(document, selection.active));
  }

  didChange({ document, contentChanges }) {
    if (!this.#lineEndings.has(document)) return;
    let changes = contentChanges.map(({ range, text }) => ({ range: rangeOf(range), text }));
    if (this.#lineEndings.get(document) !== document.eol) {
      this.#lineEndings.set(document, document.eol); // that changes every line, and is reported as no edit
      changes = [{ text: document.getText() }];
    }
    const params = { textDocument: identify(document), contentChanges: changes };
    if (changes.length) this.#connection.notify("textDocument/didChange", params);
  }

  didClose(document) {
    if (this.#lineEndings.delete(document)) {
      this.#connection.notify("textDocument/didClose", { textDocument: identify(document) });
    }
  }

  async suggest(document, position, context, cancellation) {
    if (!this.#open(document)) return [];
    const triggerKind = context.triggerKind === vscode.InlineCompletionTriggerKind.Invoke ? 1 : 2;
    const params = { ...placeOf(document, position), context: { triggerKind } };
    const version = document.version;
    const answer = await this.#connection.request("textDocument/inlineCompletion", params, cancellation);
    if (!answer || document.version !== version) return [];
    // While the menu is open, VS Code shows only what replaces the same text as its selected entry does.
    const range = new vscode.Range(context.selectedCompletionInfo?.range.start ?? position, position);
    const typed = document.getText(range);
    return answer.items.map((item) => new vscode.InlineCompletionItem(typed + item.insertText, range, item.command));
  }

  // VS Code opens many documents that nobody edits, so each is sent when it is first used.
  #open(document) {
    if (!this.#isReady || !SCHEMES.includes(document.uri.scheme)) return false;
    if (!this.#lineEndings.has(document)) {
      this.#lineEndings.set(document, document.eol);
      const textDocument = { ...identify(document), languageId: document.languageId, text: document.getText() };
      this.#connection.notify("textDocument/didOpen", { textDocument });
    }
    return true;
  }
}

function showMessage(method, params) {
  if (method !== "window/showMessage") return;
  const text = params.message.replaceAll("](", "] ("); // or a file's name could become a link that runs a command
  if (params.type === INFO) vscode.window.showInformationMessage(text);
  else vscode.window.showWarningMessage(text);
}

const identify = (document) => ({ uri: document.uri.toString(), version: document.version });
const positionOf = ({ line, character }) => ({ line, character });
const rangeOf = ({ start, end }) => ({ start: positionOf(start), end: positionOf(end) });
const placeOf = (document, position) => ({ textDocument: identify(document), position: positionOf(position) });

module.exports = { SCHEMES, Server };
