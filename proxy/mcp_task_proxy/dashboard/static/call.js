// How a call is described, in the table and in its details alike.

import { duration, setText } from "./text.js";

const STATES = {
  running: ["busy", ""],
  asking: ["busy", "The upstream is waiting for the client's input."],
  cancelling: ["warn", "A cancel was ordered, but the upstream has not ended the operation yet."],
  parked: ["warn", "Polls wait for the client to return with credentials. The task may well be running."],
  unreachable: ["warn", "Contact with the upstream is lost, and the task may well be running. A repeated call, or a cancel, starts the polls again."],
  orphaned: ["warn", "No running proxy follows this call. The task may well be running: its status is the last one seen."],
  completed: ["good", ""],
  error: ["bad", "The upstream refused the call."],
  failed: ["bad", ""],
  cancelled: ["quiet", "The operation may have been partly carried out."],
  not_started: ["quiet", "The call did not run."],
  vanished: ["doubt", "The upstream forgot the task. Check the operation's effects before anyone repeats it."],
  unknown: ["doubt", "The call may or may not have run. Check the operation's effects before anyone repeats it."],
};

export const tone = (call) => (call.isError ? "bad" : STATES[call.state][0]);

export function advice(call) {
  return [
    STATES[call.state][1],
    call.isError && "The tool ran to its end, and reported an error.",
    call.client === "undelivered" && "Its client has not been told the outcome. Reading it here does not count as delivery.",
    call.releasable && "Its lock keeps other calls out until you release it, or the call expires.",
  ].filter(Boolean).join(" ");
}

export const stateName = (state) => state.replace("_", " ");

export function setBadge(node, call) {
  setText(node, call.isError ? "tool error" : stateName(call.state));
  node.dataset.tone = tone(call);
}

export const seconds = (time) => Date.parse(time) / 1000;

export const took = (call) => call.endedAt && duration(seconds(call.endedAt) - seconds(call.startedAt));
