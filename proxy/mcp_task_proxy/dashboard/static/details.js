// The panel with one call: its facts, its result, and what can be done to it.

import { get, request } from "./api.js";
import { advice, setBadge, tone, took } from "./call.js";
import { partNodes, save } from "./result.js";
import { byId, setFacts, setNotice, setText } from "./text.js";

const CLIENTS = {
  attached: "Attached: a response is open",
  answered: "Answered: the outcome was sent",
  detached: "Detached: no response is open",
  undelivered: "Undelivered: the outcome was not sent",
};

const ACTIONS = {
  cancel: {
    question: "Cancel this call?",
    consequence: "The upstream is asked to stop, which may leave the operation half done. The client is told that an operator cancelled.",
    refuse: "Let it run",
    agree: "Cancel call",
  },
  release: {
    question: "Release this lock?",
    consequence: "The operation may still be running, and the next call would then overlap it. Release the lock only once you have seen that it has stopped.",
    refuse: "Keep the lock",
    agree: "Release lock",
  },
};

const panel = byId("details");
const confirmation = byId("confirm");

/** What the open panel shows. A response counts only while the view that asked for it is still this one. */
let view = null;

export function openDetails(id) {
  view = { path: `calls/${encodeURIComponent(id)}`, call: null, resultOf: "", resultTrouble: "", failure: "" };
  panel.classList.add("loading");
  setText(byId("tool"), "Call");
  setNotice(byId("details-trouble"), "");
  byId("result").hidden = true;
  if (!panel.open) panel.showModal();
  return refreshDetails();
}

export function closeDetails() {
  view = null;
  confirmation.close("");
  panel.close();
  for (const id of ["facts", "parts", "subject"]) byId(id).replaceChildren();
}

export function onClose(listener) {
  // The event is queued, and another call may have been opened since.
  panel.addEventListener("close", () => panel.open || listener());
}

export async function refreshDetails() {
  const asked = view;
  if (!asked) return;
  try {
    const call = await get(asked.path);
    if (asked !== view) return;
    show(call);
    setNotice(byId("details-trouble"), asked.failure || asked.resultTrouble);
    await showResult(asked, call);
  } catch (error) {
    if (asked === view) setNotice(byId("details-trouble"), asked.failure || error.message);
  }
}

const moment = (time) => time && new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "long" });

function show(call) {
  view.call = call;
  panel.classList.remove("loading");
  setText(byId("tool"), call.tool || "(no name)");
  setBadge(byId("state"), call);
  setNotice(byId("advice"), advice(call));
  byId("advice").dataset.tone = call.needsAttention && tone(call) !== "doubt" ? "warn" : tone(call);
  setFacts(byId("facts"), [
    ["Arguments", call.arguments.join("\n"), "code"],
    ["Caller", call.caller],
    ["Upstream", [call.upstream, call.upstreamUrl].filter(Boolean).join(" · ")],
    ["Status", [call.status, call.statusMessage].filter(Boolean).join(": ")],
    ["Reason", call.reason],
    ["Client", CLIENTS[call.client]],
    ["Lock", { held: "Held", released: "Released" }[call.lock]],
    ["Started", moment(call.startedAt)],
    ["Took", took(call)],
    ["Call", call.callId, "code"],
    ["Task", call.taskId, "code"],
  ]);

  const hadFocus = byId("actions").contains(document.activeElement) && document.activeElement;
  byId("cancel").hidden = Boolean(call.endedAt);
  byId("release").hidden = !call.releasable;
  byId("actions").hidden = byId("cancel").hidden && byId("release").hidden;
  if (hadFocus?.hidden) byId("close").focus();
}

/** A result may be large, so it is fetched once for each ending. A real outcome can replace `unknown`. */
async function showResult(asked, call) {
  const ending = call.endedAt ? `${call.state} ${call.endedAt}` : "";
  if (ending === asked.resultOf) return;
  asked.resultOf = ending;
  const parts = await get(`${asked.path}/parts`).catch((error) => {
    asked.resultOf = "";
    asked.resultTrouble = error.message;
    throw error;
  });
  asked.resultTrouble = "";
  if (asked !== view) return;
  byId("parts").replaceChildren(...partNodes(parts, call.callId));
  byId("result").hidden = !parts.length;
}

function confirmed(action, call) {
  for (const [id, words] of Object.entries(ACTIONS[action])) setText(byId(id), words);
  setFacts(byId("subject"), [
    ["Tool", call.tool, "code"],
    ["Arguments", call.arguments.join("\n"), "code"],
    ["Caller", call.caller],
    ["Started", moment(call.startedAt)],
    ["Call", call.callId, "code"],
  ]);
  confirmation.returnValue = "";
  confirmation.showModal();
  return new Promise((resolve) => {
    confirmation.addEventListener("close", () => resolve(confirmation.returnValue === "yes"), { once: true });
  });
}

/** Run what a button does. A failure stays on show until the next attempt, since an update would hide it. */
function onClick(id, work) {
  byId(id).addEventListener("click", async () => {
    const asked = view;
    asked.failure = "";
    await work(asked).catch((error) => (asked.failure = error.message));
    await refreshDetails();
  });
}

for (const action of Object.keys(ACTIONS)) {
  onClick(action, async ({ path, call }) => (await confirmed(action, call)) && request(`${path}/${action}`, "POST"));
}
onClick("download", async ({ path, call }) => save(await (await request(`${path}/result`)).blob(), `${call.callId}.json`));

byId("close").addEventListener("click", () => panel.close());
panel.addEventListener("mousedown", ({ target }) => target === panel && panel.close()); // the backdrop
