// The dialog that asks before anything is changed. It stays open until the server agrees, so a refusal appears in it.

import { byId, setFacts, setNotice, setText } from "./text.js";

/** This is longer than the gap between the taps of a double tap, on any system's default setting. */
const TAP_GUARD_MS = 700;

const dialog = byId("confirm");
const form = byId("confirm-form");
let asked = null;
let guardTimer = 0;

/**
 * Ask a question. `describe` is called again at each refresh, and returns the facts and the consequence as they then
 * stand, or an `obstacle` once the action no longer applies. `act` gets the form's fields, and may throw a refusal.
 */
export function ask({ question, refuse, agree, describe, act, hasFields = false }) {
  asked = { describe, act, refuse, refusal: "", busy: false };
  setText(byId("question"), question);
  setText(byId("agree"), agree);
  form.reset();
  byId("fields").hidden = byId("fields").disabled = !hasFields;
  refreshQuestion();
  guardAgainstTaps();
  dialog.showModal();
  if (!hasFields) byId("refuse").focus();
}

export function refreshQuestion() {
  if (!asked || asked.busy) return;
  const { facts = [], consequence = "", obstacle = "" } = asked.describe();
  setFacts(byId("subject"), facts);
  byId("subject").hidden = !facts.length;
  setNotice(byId("consequence"), obstacle ? "" : consequence);
  setNotice(byId("refusal"), obstacle || asked.refusal);
  setText(byId("refuse"), obstacle ? "Close" : asked.refuse);
  if (obstacle && document.activeElement === byId("agree")) byId("refuse").focus();
  // The button keeps its place, so that no other moves under a finger that is on its way down.
  byId("agree").disabled = Boolean(obstacle);
}

export function dropQuestion() {
  asked = null;
  dialog.close();
  byId("subject").replaceChildren();
}

/** The dialog may open with its button just where the last tap fell, so it takes no taps until they have paused. */
function guardAgainstTaps() {
  form.classList.add("guarded");
  clearTimeout(guardTimer);
  guardTimer = setTimeout(() => form.classList.remove("guarded"), TAP_GUARD_MS);
}

dialog.addEventListener("pointerdown", (event) => {
  if (!form.classList.contains("guarded")) return;
  event.preventDefault();
  guardAgainstTaps();
});

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  const submitted = asked;
  if (submitted.busy) return;
  submitted.busy = true;
  setNotice(byId("refusal"), "");
  try {
    await submitted.act(Object.fromEntries(new FormData(form)));
    if (asked === submitted) dropQuestion();
  } catch (error) {
    Object.assign(submitted, { refusal: error.message, busy: false });
    refreshQuestion();
  }
  document.dispatchEvent(new Event("acted"));
});

byId("refuse").addEventListener("click", dropQuestion);
dialog.addEventListener("cancel", dropQuestion);
