// Whether the page is up to date: the pill in the masthead, and the notice that says why not.

import { byId, moment, setNotice } from "./text.js";

let goodAt = null;

/**
 * `notices` are sentences. `stale` means that the rows may no longer be true, and `readAt` is the server's Unix time
 * of its last good reading. The notice is repeated inside each dialog, since a dialog covers the page.
 */
export function showStatus({ notices, stale, paused, readAt = null }) {
  goodAt = readAt ?? goodAt;
  const lastGood = goodAt ? `The last good reading was at ${moment(goodAt * 1000)}.` : "";
  const words = (stale ? ["Not up to date.", ...notices, lastGood] : notices).join(" ").trim();
  for (const node of document.querySelectorAll(".staleness")) {
    setNotice(node, words || (paused && node.id === "trouble" ? `The table is paused. ${lastGood}` : ""));
    node.dataset.tone = stale ? "bad" : words ? "warn" : "quiet";
  }
  const [state, tone] = paused ? ["Paused", "quiet"] : stale ? ["Not live", "bad"] : words ? ["Incomplete", "warn"] : ["Live", "good"];
  setNotice(byId("live"), state);
  byId("live").dataset.tone = tone;
}

export function hideStatus() {
  byId("live").hidden = byId("trouble").hidden = true;
}

// The table's heading sticks just below the notice, whose height depends on its words.
new ResizeObserver(() => {
  document.documentElement.style.setProperty("--notice-height", `${byId("banner").offsetHeight}px`);
}).observe(byId("banner"));
