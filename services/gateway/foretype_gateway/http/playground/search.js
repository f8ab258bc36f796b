// The search box and its ranked list.
"use strict";

const SHOP = "sample shop"; // no list on a server has a name with spaces
const SHOP_CONTEXT = "Searches in a kitchen shop:\n";

class SearchBox {
  #field = $("search");
  #asker = new Asker($("search-status"));
  #list = null; // { id, choices }
  #selected = -1;

  constructor() {
    const field = this.#field;
    field.addEventListener("input", (event) => event.isComposing || this.refresh());
    field.addEventListener("compositionstart", () => this.#close());
    field.addEventListener("compositionend", () => this.refresh());
    field.addEventListener("keydown", (event) => this.#onKey(event));
    $("ranked").addEventListener("mousedown", (event) => event.preventDefault()); // keeps a phone's keyboard up
    $("phrases").addEventListener("change", () => this.refresh());
    $("blocked").addEventListener("input", () => this.refresh());
    this.offerLists([]);
  }

  /** `names` are the server's lists, for the chosen model and key. */
  offerLists(names) {
    const chosen = $("phrases").value;
    const options = ["", SHOP, ...names].map((name) => new Option(name || "any text", name, false, name === chosen));
    $("phrases").replaceChildren(...options);
    this.#showExample();
  }

  #showExample() {
    this.#field.placeholder = { "": "Try “how to m”", [SHOP]: "Try “cre”" }[$("phrases").value] ?? "";
  }

  #fields(typed) {
    const list = $("phrases").value;
    const common = { prompt: typed, n: 5, ranked: true, bad_words: $("blocked").value.match(/[^,\s][^,]*/g) ?? [] };
    if (list === SHOP) return { ...common, prompt: SHOP_CONTEXT + typed, guided_choice: SAMPLE_SHOP };
    return list ? { ...common, phrases: list } : { ...common, stop: ["\n"], max_tokens: 2 };
  }

  async refresh() {
    const prompt = this.#field.value;
    this.#close();
    this.#showExample();
    if (!prompt.trim()) return;
    const reply = await this.#asker.ask(this.#fields(prompt), "No suggestion");
    const choices = reply?.choices.filter((choice) => choice.text);
    if (!choices?.length) return;
    this.#list = { id: reply.id, choices };
    report(reply.id, "shown");
    this.#draw(choices.map((choice, place) => this.#row(prompt, choice, place)));
    if (document.activeElement === this.#field) $("ranked").scrollIntoView({ block: "nearest" });
  }

  #row(prompt, { text, probability, replaces = "" }, place) {
    const percent = probability < 0.001 ? "< 0.1%" : `${(100 * probability).toFixed(1)}%`;
    return element(
      "li",
      { id: `choice-${place}`, role: "option", onclick: () => this.#accept(place) },
      element("span", { className: "phrase" }, prompt.slice(0, prompt.length - replaces.length), element("b", {}, text)),
      element("span", { className: "probability" }, percent),
    );
  }

  #onKey(event) {
    if (belongsToIme(event)) return;
    const count = this.#list?.choices.length;
    if (event.key === "Escape") this.#close();
    else if (event.key === "ArrowDown" && !count) this.refresh();
    else if (event.key === "ArrowDown") this.#select((this.#selected + 1) % count);
    else if (event.key === "ArrowUp" && count) this.#select((this.#selected > 0 ? this.#selected : count) - 1);
    else if (event.key === "Enter" && this.#selected >= 0) this.#accept(this.#selected);
    else return;
    event.preventDefault();
  }

  #select(place) {
    this.#selected = place;
    [...$("ranked").children].forEach((row, each) => row.setAttribute("aria-selected", each === place));
    this.#field.setAttribute("aria-activedescendant", place < 0 ? "" : `choice-${place}`);
  }

  #accept(place) {
    const { index, text, replaces = "" } = this.#list.choices[place];
    report(this.#list.id, "accepted", { index });
    this.#list = null;
    const end = this.#field.value.length;
    this.#field.setSelectionRange(end - replaces.length, end);
    typeInto(this.#field, text);
  }

  #close() {
    this.#asker.cancel();
    if (this.#list) report(this.#list.id, "dismissed");
    this.#list = null;
    this.#draw([]);
  }

  #draw(rows) {
    $("ranked").replaceChildren(...rows);
    this.#field.setAttribute("aria-expanded", rows.length > 0);
    this.#select(-1);
  }
}
