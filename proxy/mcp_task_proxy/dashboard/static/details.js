// The panel with one call: its facts, its result, and what can be done to it.

import { get, request } from "./api.js";
import { setState, tone, took } from "./call.js";
import { ask, dropQuestion, refreshQuestion } from "./confirm.js";
import { partNodes, save } from "./result.js";
import { byId, moment, setFacts, setNotice, setText, stateName } from "./text.js";

const CLIENTS = {
  attached: "Attached: a response is open",
  answered: "Answered: the outcome was sent",
  detached: "Detached: no response is open",
  undelivered: "Undelivered: the outcome did not reach it",
};

export const OVERLAP_WARNING = "The operation may still be running, and the next call would then overlap it. Release the lock only once you have seen that it has stopped.";

const ACTIONS = {
  cancel: {
    question: "Cancel this call?",
    refuse: "Let it run",
    agree: "Cancel call",
    obstacle: (call) => (call.endedAt && `The call has ended (${stateName(call.label)}), so there is nothing to cancel.`) || (call.cancelOrdered && !call.cancelGivenUp && "A cancel has already been ordered."),
    consequence(call) {
      if (call.state === "queued") return "The call leaves the queue, and is never sent. The client is told that an operator cancelled.";
      const effect = "The upstream is asked to stop, which may leave the operation half done. The client is told that an operator cancelled.";
      if (call.cancelGivenUp) return `The proxy tries again to reach the upstream. ${effect}`;
      if (call.cancelObstacle) return `The order will have to wait, because ${call.cancelObstacle}. It cannot be taken back, and is carried out as soon as that changes. ${effect}`;
      return call.taskId ? effect : "The call has no task, so the proxy may only be able to hang up on the upstream, and the tool may run on. The client is told that an operator cancelled.";
    },
  },
  release: {
    question: "Release this call?",
    refuse: "Leave it",
    agree: "Release",
    obstacle: (call) => !call.releasable && (call.lock === "held" ? "A proxy is following the operation again, so its lock stays." : "The call no longer holds its lock."),
    consequence: (call) => (call.lock ? OVERLAP_WARNING : "The call has no lock. It will no longer count towards its caller's quota, and its task is not stopped."),
  },
};

const panel = byId("details");

/** What the open panel shows. A response is used only if the view that asked for it is still this one. */
let view = null;

export function openDetails(id) {
  view = { path: `calls/${encodeURIComponent(id)}`, call: null, gone: "", resultOf: "", resultTrouble: "", turn: 0, shownTurn: 0 };
  setText(byId("tool"), "Call");
  setNotice(byId("details-trouble"), "");
  showNoCall();
  if (!panel.open) panel.showModal();
  return refreshDetails();
}

export function closeDetails() {
  view = null;
  dropQuestion();
  panel.close();
  showNoCall();
}

export function onClose(listener) {
  // The event arrives late, by when the page may have closed the panel itself, or opened it for another call.
  panel.addEventListener("close", () => panel.open || (view && listener()));
}

export async function refreshDetails() {
  const asked = view;
  if (!asked) return;
  const turn = ++asked.turn;
  const [call, error] = await get(asked.path).then((body) => [body], (failure) => [null, failure]);
  if (asked !== view || turn < asked.shownTurn) return;
  asked.shownTurn = turn;
  if (call) {
    Object.assign(asked, { call, gone: "" });
    show(call);
    showResult(asked, call);
  } else if (error.status === 404) {
    Object.assign(asked, { call: null, gone: error.message, resultOf: "", resultTrouble: "" });
    showNoCall();
  }
  // Any other error is one of reading the store, which the page's own notice reports.
  setNotice(byId("details-trouble"), asked.gone || asked.resultTrouble);
  refreshQuestion();
}

function showNoCall() {
  for (const id of ["state", "advice", "actions", "result"]) byId(id).hidden = true;
  for (const id of ["facts", "parts"]) byId(id).replaceChildren();
}

function show(call) {
  setText(byId("tool"), call.tool || "(no name)");
  setState(byId("state"), call);
  byId("state").hidden = false;
  setNotice(byId("advice"), call.advice);
  byId("advice").dataset.tone = call.needsAttention && tone(call) !== "doubt" ? "warn" : tone(call);
  setFacts(byId("facts"), [
    ["Arguments", call.arguments.join("\n"), "code"],
    ["Caller", call.caller],
    ["Upstream", [call.upstream, call.upstreamUrl].filter(Boolean).join(" · ")],
    ["Status", call.progress],
    ["Polls", call.failingSince && `Failing since ${moment(call.failingSince)}: ${call.failure}`],
    ["Reason", call.reason],
    ["Unreadable answer", call.unreadAnswer, "code"],
    ["Client", CLIENTS[call.client]],
    ["Lock", { held: "Held", released: "Released" }[call.lock]],
    ["Started", moment(call.startedAt)],
    ["Took", took(call)],
    ["Call", call.callId, "code"],
    ["Task", call.taskId, "code"],
  ]);

  const focused = document.activeElement;
  for (const [id, action] of Object.entries(ACTIONS)) byId(id).hidden = Boolean(action.obstacle(call));
  byId("actions").hidden = byId("cancel").hidden && byId("release").hidden;
  if (panel.contains(focused) && focused.hidden) byId("close").focus();
}

/** A result may be large, so it is fetched once for each ending. A call ends twice if an outcome replaces `unknown`. */
async function showResult(asked, call) {
  const ending = call.endedAt ? `${call.state} ${call.endedAt}` : "";
  if (ending === asked.resultOf) return;
  asked.resultOf = ending;
  try {
    const parts = await get(`${asked.path}/parts`);
    asked.resultTrouble = "";
    if (asked !== view || asked.resultOf !== ending) return;
    const saveText = (index, name) => download(`${asked.path}/parts/${index}`, name);
    byId("parts").replaceChildren(...partNodes(parts, call.callId, saveText));
    byId("result").hidden = !parts.length;
    for (const end of byId("parts").querySelectorAll(".end")) end.scrollTop = end.scrollHeight;
  } catch (error) {
    Object.assign(asked, { resultOf: "", resultTrouble: error.message });
  }
}

async function download(path, name) {
  const asked = view;
  try {
    save(await (await request(path)).blob(), name);
    asked.resultTrouble = "";
  } catch (error) {
    asked.resultTrouble = `Nothing was saved. ${error.message}`;
  }
  await refreshDetails();
}

for (const [name, action] of Object.entries(ACTIONS)) {
  byId(name).addEventListener("click", () => {
    const asked = view;
    ask({ ...action, describe: () => describe(action, asked), act: () => request(`${asked.path}/${name}`, "POST") });
  });
}

function describe(action, { call, gone }) {
  if (!call) return { obstacle: gone };
  const facts = [
    ["Tool", call.tool, "code"],
    ["Arguments", call.arguments.join("\n"), "code"],
    ["State", [stateName(call.label), call.progress].filter(Boolean).join(" · ")],
    ["Caller", call.caller],
    ["Call", call.callId, "code"],
  ];
  return { facts, consequence: action.consequence(call), obstacle: action.obstacle(call) || "" };
}

byId("download").addEventListener("click", () => download(`${view.path}/result`, `${view.call.callId}.json`));
byId("close").addEventListener("click", () => panel.close());
panel.addEventListener("mousedown", ({ target, detail }) => {
  // Only a press on the backdrop has the dialog as its target. The second press of a double click on a row is ignored.
  if (target === panel && detail < 2) panel.close();
});
