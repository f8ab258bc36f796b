// Draws the grey text. The textarea shows the user's own text and is never moved, so the caret, clicks, undo and input
// methods are the browser's. Behind it, an invisible copy of the text finds where the cursor is.
"use strict";

function drawGhost(before, text, after) {
  const ghost = $("ghost");
  $("before").textContent = before;
  $("after").textContent = `${after}\n`;
  ghost.textContent = text;
  ghost.classList.remove("boxed");
  ghost.style.cssText = "";
  if (!text) return;
  const caret = $("caret");
  const takesMoreRows = ghost.getBoundingClientRect().bottom > caret.getBoundingClientRect().bottom + 8;
  if (/^.*\S/.test(after) || (takesMoreRows && /\S/.test(after))) boxBelow(caret, ghost);
}

/** For a suggestion that would otherwise be drawn over the user's text. */
function boxBelow(caret, ghost) {
  const inset = 8; // the box's border and padding
  ghost.classList.add("boxed");
  ghost.style.top = `${caret.offsetTop + caret.offsetHeight + 4}px`;
  if (ghost.textContent.includes("\n")) {
    // Its later lines bring their own indentation, so they line up with the file's.
    const margin = $("before").offsetLeft;
    ghost.style.left = `${margin - inset}px`;
    ghost.style.textIndent = `${caret.offsetLeft - margin}px`;
  } else {
    ghost.style.left = `${Math.min(caret.offsetLeft, $("sheet").clientWidth - ghost.offsetWidth) - inset}px`;
  }
}

/** The cursor comes last, as it matters more if both do not fit. */
function revealCursor() {
  for (const id of ["ghost", "caret"]) $(id).scrollIntoView({ block: "nearest" });
}
