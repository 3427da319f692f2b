// The list of locks: who has each one, since when, who waits for it, and the buttons to hold and release it.

import { request } from "./api.js";
import { ask, refreshQuestion } from "./confirm.js";
import { OVERLAP_WARNING } from "./details.js";
import { byId, duration, element, fromTemplate, moment, seconds, setBadge, setChildren, setNotice, setText, stateName } from "./text.js";

const TONES = { in_use: "busy", in_doubt: "doubt", reserved: "quiet", out_of_service: "warn", free: "good" };
const WAITERS_NAMED = 5;

const list = byId("lock-list");
let locks = [];

const keyOf = (lock) => `${lock.id} ${lock.upstream}`;
const callName = ({ tool, caller }) => (caller ? `${tool} for ${caller}` : tool);

export function showLocks(latest, now) {
  locks = latest;
  setChildren(list, locks, keyOf, () => fromTemplate("lock")).forEach((item, index) => fill(item, locks[index], now));
  byId("no-locks").hidden = locks.length > 0;
  refreshQuestion();
}

function holder(lock) {
  if (lock.state === "out_of_service") return `${lock.reason} (${lock.operator})${lock.callId ? `. It is also held by ${callName(lock)}.` : ""}`;
  if (lock.state === "reserved") return `Kept for ${lock.caller || "its last caller"}`;
  return [callName(lock), lock.reason].filter(Boolean).join(": ");
}

function fill(item, lock, now) {
  const field = (name) => item.querySelector(`[data-field=${name}]`);
  const ago = (time) => duration(now - seconds(time));
  setBadge(field("state"), lock.state, TONES[lock.state]);
  setText(field("name"), lock.name);
  setText(field("upstream"), lock.upstream);
  setText(field("holder"), holder(lock));
  setText(field("since"), [lock.since && `for ${ago(lock.since)}`, lock.until && `until ${moment(lock.until)}`].filter(Boolean).join(", "));

  const named = lock.waiting.slice(0, WAITERS_NAMED);
  setChildren(field("waiting"), named, (waiter) => waiter.callId, () => element("li")).forEach((node, index) => {
    const waiter = named[index];
    setText(node, `${callName(waiter)} has waited ${ago(waiter.since)}${waiter.attached ? "" : ", and its client is away"}`);
  });
  setNotice(field("more"), lock.waiting.length > named.length ? `and ${lock.waiting.length - named.length} more` : "");

  field("open").hidden = !lock.callId;
  field("hold").hidden = lock.state === "out_of_service";
  field("release").hidden = lock.state === "free";
  setText(field("release"), `${releaseWords(lock).agree}…`);
}

function releaseWords(lock) {
  if (lock.state === "out_of_service") return { question: "Put this back in service?", agree: "Put back", consequence: `Calls can use it again.${lock.callId ? ` If the lock of the call that holds it is in doubt, that is released too. ${OVERLAP_WARNING}` : ""}` };
  if (lock.state === "reserved") return { question: "End this reservation?", agree: "Release", consequence: "Another caller may then use it between two of this caller's calls." };
  if (!lock.needsForce) return { question: "Release this lock?", agree: "Release", consequence: OVERLAP_WARNING };
  return { question: "Take this lock from a running call?", agree: "Force", consequence: "The call has not ended, and this does not stop its operation. Force the lock only once you have seen that it has stopped, or the next call will overlap it." };
}

const facts = (lock) => [["Lock", lock.name, "code"], ["Upstream", lock.upstream], ["State", stateName(lock.state)], ["Held by", holder(lock)]];

function askToRelease(seen) {
  const { question, agree, consequence } = releaseWords(seen);
  function describe() {
    const lock = locks.find((each) => keyOf(each) === keyOf(seen));
    if (!lock) return { obstacle: "The lock is free now." };
    const isSame = lock.state === seen.state && lock.callId === seen.callId;
    return { facts: facts(lock), consequence, obstacle: isSame ? "" : "The lock has changed since you chose it. Look at it again." };
  }
  // The order names the state and the call that the operator saw, and the server refuses it if either has changed.
  const order = { id: seen.id, upstream: seen.upstream, force: seen.needsForce, state: seen.state, callId: seen.callId };
  ask({ question, agree, refuse: "Leave it", describe, act: () => request("locks/release", "POST", order) });
}

function askToHold(lock) {
  ask({
    question: "Take out of service",
    agree: "Take out",
    refuse: "Leave it",
    hasFields: true,
    describe: () => ({ consequence: "New calls for it are refused, and are told your reason. A call that is running goes on." }),
    act: ({ values, upstream, reason }) => request("locks/hold", "POST", { values: lock ? [lock.id] : values.split(",").map((each) => each.trim()), upstream, reason }),
  });
  const fields = byId("fields").elements;
  Object.assign(fields.values, { value: lock?.name ?? "", readOnly: Boolean(lock) });
  fields.upstream.value = lock?.upstream ?? "";
  (lock ? fields.reason : fields.values).focus();
}

export function onOpenHolder(open) {
  list.addEventListener("click", ({ target }) => {
    const lock = locks.find((each) => keyOf(each) === target.closest("#lock-list > li")?.dataset.id);
    const actions = { open: () => open(lock.callId), hold: () => askToHold(lock), release: () => askToRelease(lock) };
    actions[target.dataset.field]?.();
  });
}

byId("hold").addEventListener("click", () => askToHold(null));
