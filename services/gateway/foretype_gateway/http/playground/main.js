// The controls, and the start.
"use strict";

const editor = new Editor();
const searchBox = new SearchBox();
let models = [];

function showConfidence() {
  const confidence = $("confidence").valueAsNumber;
  $("confidence-shown").textContent = confidence ? confidence.toFixed(2) : "Off";
}

function askAgain() {
  editor.refresh();
  searchBox.offerLists(models.find(({ id }) => id === $("model").value)?.phrases ?? []);
  searchBox.refresh();
}

async function connect() {
  try {
    const chosen = keptInBrowser.get("model");
    models = (await call("v1/models")).data;
    $("model").replaceChildren(...models.map(({ id }) => new Option(id, id, false, id === chosen)));
    showProblem("");
    askAgain();
  } catch (error) {
    showProblem(error.message);
  }
}

function keepControl(id, property, onChange) {
  $(id)[property] = keptInBrowser.get(id) ?? $(id)[property];
  $(id).addEventListener("change", () => {
    keptInBrowser.set(id, $(id)[property]);
    onChange();
  });
}

keepControl("model", "value", askAgain);
keepControl("healing", "checked", askAgain);
keepControl("confidence", "value", () => editor.refresh());
$("confidence").addEventListener("input", showConfidence);
$("retry").addEventListener("click", connect);

// The key outlives a reload, but not its tab.
$("key").value = keptInTab.get("key") ?? "";
$("key-field").hidden = !$("key").value;
$("key").addEventListener("change", () => {
  keptInTab.set("key", $("key").value);
  connect();
});

if (/Mac|iPad/.test(navigator.platform)) $("word-key").textContent = "⌘ →";
showConfidence();
connect();
