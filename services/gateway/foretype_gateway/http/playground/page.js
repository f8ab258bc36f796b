// What every part of the page uses.
"use strict";

const $ = (id) => document.getElementById(id);

/** Strings among the children become text nodes, never markup. */
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** Storage may be forbidden or full. The page works without it. */
function shelf(storage) {
  return {
    get(name) {
      try {
        return JSON.parse(window[storage].getItem(`foretype.${name}`));
      } catch {
        return null;
      }
    },
    set(name, value) {
      try {
        window[storage].setItem(`foretype.${name}`, JSON.stringify(value));
      } catch {}
    },
  };
}

const keptInBrowser = shelf("localStorage");
const keptInTab = shelf("sessionStorage");

function showProblem(message) {
  $("problem").hidden = !message;
  $("error").textContent = message;
}

/** Unlike setting the value, this keeps the undo history. */
function typeInto(field, text) {
  field.focus();
  document.execCommand("insertText", false, text);
}

/** Safari sends the key that ends a composition after the end, marked only by this code. */
const belongsToIme = (event) => event.isComposing || event.keyCode === 229;
