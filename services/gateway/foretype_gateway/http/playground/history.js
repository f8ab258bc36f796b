// The table of answered requests.
"use strict";

const HISTORY_ROWS = 100;

function addToHistory({ choices, usage }, milliseconds) {
  const figure = (number) => Math.round(number).toLocaleString("en");
  const text = choices[0].text;
  const cells = [
    text
      ? element("td", { title: text }, text.replace(/\n\s*/g, " ↵ "))
      : element("td", { className: "nothing" }, "No suggestion"),
    element("td", {}, `${figure(milliseconds)} ms`),
    element("td", {}, `${figure(usage.prompt_tokens_details.cached_tokens)} of ${figure(usage.prompt_tokens)}`),
  ];
  $("history").prepend(element("tr", {}, ...cells));
  $("history").rows[HISTORY_ROWS]?.remove();
}
