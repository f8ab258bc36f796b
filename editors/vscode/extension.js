// Keeps `foretype lsp` running, and passes VS Code's events on to it. Every rule is in the language server.

const vscode = require("vscode");
const { SCHEMES, Server } = require("./server");

const SECRET = "apiKey";
const RESTART_AFTER_MS = 5000;

let server;

async function activate(context) {
  let apiKey = await context.secrets.get(SECRET);
  let startedAt = 0;
  let hasToldOfFailure = false;

  function start() {
    server?.close();
    const settings = vscode.workspace.getConfiguration("foretype");
    const program = settings.get("path");
    const options = { ...settings.get("options") };
    if (settings.get("address")) options.address = settings.get("address");
    if (apiKey) options.api_key = apiKey;
    startedAt = Date.now();
    server = new Server(program, options, (error) => {
      if (hasToldOfFailure) return;
      hasToldOfFailure = true;
      vscode.window.showWarningMessage(`Foretype: cannot run "${program} lsp": ${error.message}. Check foretype.path.`);
    });
    server.ready.then(() => focus(vscode.window.activeTextEditor));
  }

  function startAfresh() {
    hasToldOfFailure = false;
    start();
  }

  function focus(editor) {
    if (editor) server.didFocus(editor);
  }

  async function provideInlineCompletionItems(document, position, trigger, cancellation) {
    if (!server.isRunning && Date.now() - startedAt > RESTART_AFTER_MS) start();
    await server.ready;
    return cancellation.isCancellationRequested ? [] : server.suggest(document, position, trigger, cancellation);
  }

  async function showStatus() {
    if (!server.isRunning) startAfresh();
    await server.ready;
    await server.execute("foretype.status");
  }

  async function setApiKey() {
    const given = await vscode.window.showInputBox({ prompt: "Your key for the Foretype gateway", password: true });
    if (given === undefined) return;
    apiKey = given;
    await context.secrets.store(SECRET, given);
    startAfresh();
  }

  start();
  const documents = SCHEMES.map((scheme) => ({ scheme }));
  context.subscriptions.push(
    vscode.languages.registerInlineCompletionItemProvider(documents, { provideInlineCompletionItems }),
    vscode.workspace.onDidChangeTextDocument((event) => server.didChange(event)),
    vscode.workspace.onDidCloseTextDocument((document) => server.didClose(document)),
    vscode.workspace.onDidChangeConfiguration((event) => event.affectsConfiguration("foretype") && startAfresh()),
    vscode.window.onDidChangeActiveTextEditor(focus),
    vscode.window.onDidChangeTextEditorSelection((event) => focus(event.textEditor)),
    vscode.commands.registerCommand("foretype.accept", (...args) => server.execute("foretype.accept", args)),
    vscode.commands.registerCommand("foretype.status", showStatus),
    vscode.commands.registerCommand("foretype.setApiKey", setApiKey),
  );
}

function deactivate() {
  return server?.close();
}

module.exports = { activate, deactivate };
