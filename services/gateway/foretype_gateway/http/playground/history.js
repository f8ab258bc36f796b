// The table of answered requests.
"use strict";

const HISTORY_ROWS = 100;

function addToHistory({ choices, usage }, milliseconds) {
  const figure = (number) => Math.round(number).toLocaleString("en");
  const text = choices[0].text;
  const { cached_tokens: cached, cut_for_time_tokens: cut } = usage.prompt_tokens_details;
  const cutForTime = cut ? ` (${figure(cut)} cut for time)` : "";
  const cells = [
    text
      ? element("td", { title: text }, text.replace(/\n\s*/g, " ↵ "))
      : element("td", { className: "nothing" }, "No suggestion"),
    element("td", {}, `${figure(milliseconds)} ms`),
    element("td", {}, `${figure(cached)} of ${figure(usage.prompt_tokens)}${cutForTime}`),
  ];
  $("history").prepend(element("tr", {}, ...cells));
  $("history").rows[HISTORY_ROWS]?.remove();
}
