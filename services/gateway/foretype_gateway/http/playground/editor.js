// The editor: when to ask for a suggestion, and what the keys do with it.
"use strict";

const INDENT = "    ";
const NEXT_WORD = /^\s*(?:[\p{L}\p{M}\p{N}_]+|[^\s\p{L}\p{M}\p{N}_]+)?/u;
// At exactly 0 the server would also stop fitting a suggestion to the text after the cursor.
const LEAST_CONFIDENCE = 1e-30;
const ANSWER_WITHIN_MS = 250;

class Editor {
  #field = $("editor");
  #asker = new Asker($("editor-status"));
  #suggestion = null; // { id, before, text, after, accepted }, the last being a count of characters
  #seen = null;
  #isComposing = false;
  #tabLeaves = false;

  constructor() {
    const field = this.#field;
    const saved = keptInBrowser.get("editor");
    if (typeof saved?.text === "string") field.value = saved.text;
    field.selectionStart = field.selectionEnd = saved?.cursor ?? field.value.length;
    this.#seen = this.#state;
    this.#draw();

    field.addEventListener("keydown", (event) => this.#onKey(event));
    field.addEventListener("input", () => this.#onChange());
    field.addEventListener("blur", () => (this.#tabLeaves = false));
    document.addEventListener("selectionchange", () => document.activeElement === field && this.#onChange());
    field.addEventListener("compositionstart", () => {
      this.#isComposing = true;
      this.#dismiss();
    });
    field.addEventListener("compositionend", () => {
      this.#isComposing = false;
      this.refresh();
    });
    window.addEventListener("resize", () => this.#draw());

    const actions = {
      accept: () => this.#accept(this.#rest),
      ghost: () => this.#accept(this.#rest),
      "accept-word": () => this.#acceptWord(),
      dismiss: () => this.#dismiss(),
      reset: () => {
        field.select();
        typeInto(field, field.defaultValue);
      },
    };
    for (const [id, action] of Object.entries(actions)) {
      $(id).addEventListener("mousedown", (event) => event.preventDefault()); // keeps a phone's keyboard up
      $(id).addEventListener("click", action);
    }
  }

  async refresh() {
    this.#dismiss();
    const [before, after] = [this.#before, this.#after];
    if (this.#isComposing || this.#isSelecting || !before) return;
    const confidence = $("confidence").valueAsNumber;
    const fields = { prompt: before, suffix: after, max_tokens: 48, min_confidence: confidence || LEAST_CONFIDENCE };
    fields.t_max_prompt_ms = ANSWER_WITHIN_MS; // unlike answer_within_ms, this yields to the key's and the server's
    const reply = await this.#asker.ask(
      confidence ? fields : { ...fields, stop: ["\n"] },
      confidence ? "No suggestion at this confidence" : "No suggestion",
    );
    const text = reply?.choices[0].text.replace(/\r\n?/g, "\n"); // as the textarea would
    if (!text) return;
    this.#suggestion = { id: reply.id, before, text, after, accepted: 0 };
    report(reply.id, "shown");
    this.#draw();
    if (document.activeElement === this.#field) revealCursor();
  }

  get #before() {
    return this.#field.value.slice(0, this.#field.selectionStart);
  }

  get #after() {
    return this.#field.value.slice(this.#field.selectionStart);
  }

  get #isSelecting() {
    return this.#field.selectionStart !== this.#field.selectionEnd;
  }

  get #state() {
    return `${this.#field.selectionStart} ${this.#field.selectionEnd} ${this.#field.value}`;
  }

  /** What is left of the suggestion, while the user's text goes along with it. */
  get #rest() {
    if (!this.#suggestion || this.#isSelecting) return "";
    const { before, text, after } = this.#suggestion;
    const typed = this.#before;
    const fits = this.#after === after && typed.startsWith(before) && (before + text).startsWith(typed);
    return fits ? text.slice(typed.length - before.length) : "";
  }

  #onChange() {
    if (this.#state === this.#seen) return; // one keystroke changes both the text and the selection
    this.#seen = this.#state;
    this.#tabLeaves = false;
    keptInBrowser.set("editor", { text: this.#field.value, cursor: this.#field.selectionStart });
    if (this.#rest) this.#draw();
    else this.refresh();
    if (!this.#isSelecting) revealCursor();
  }

  #onKey(event) {
    if (belongsToIme(event) || event.shiftKey || event.altKey) return;
    const key = (event.ctrlKey || event.metaKey ? "Ctrl+" : "") + event.key;
    if (key === "Tab" && this.#rest) this.#accept(this.#rest);
    else if (key === "Tab" && !this.#tabLeaves) this.#indent();
    else if (key === "Ctrl+ArrowRight" && this.#rest) this.#acceptWord();
    else if (key === "Enter") this.#breakLine();
    else if (key === "Escape") {
      this.#tabLeaves = !this.#rest;
      this.#dismiss();
    } else return;
    event.preventDefault();
  }

  #accept(text) {
    const suggestion = this.#suggestion;
    if (!text) return;
    suggestion.accepted += [...text].length;
    report(suggestion.id, "accepted", text === suggestion.text ? {} : { characters: suggestion.accepted });
    typeInto(this.#field, text);
  }

  #acceptWord() {
    this.#accept(NEXT_WORD.exec(this.#rest)[0]);
  }

  #dismiss() {
    this.#asker.cancel();
    if (this.#suggestion?.accepted === 0) report(this.#suggestion.id, "dismissed");
    this.#suggestion = null;
    this.#draw();
  }

  #indent() {
    const field = this.#field;
    if (!this.#isSelecting) return typeInto(field, INDENT);
    const start = (field.selectionStart = this.#before.lastIndexOf("\n") + 1);
    typeInto(field, field.value.slice(start, field.selectionEnd).replace(/^(?=.)/gm, INDENT));
    field.selectionStart = start;
  }

  #breakLine() {
    const line = this.#before.split("\n").pop();
    typeInto(this.#field, `\n${/^[ \t]*/.exec(line)[0]}${/[:{]$/.test(line) ? INDENT : ""}`);
  }

  #draw() {
    const rest = this.#rest;
    drawGhost(this.#before, rest, this.#after);
    for (const id of ["accept", "accept-word", "dismiss"]) $(id).disabled = !rest;
  }
}
