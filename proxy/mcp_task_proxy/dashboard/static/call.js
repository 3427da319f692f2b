// How a call is shown, in the table and in its panel alike.

import { duration, seconds, setBadge } from "./text.js";

/** The colour of each label. A label that is not listed is a warning. */
const TONES = {
  queued: "quiet",
  running: "busy",
  asking: "busy",
  completed: "good",
  tool_error: "bad",
  error: "bad",
  failed: "bad",
  cancelled: "quiet",
  not_started: "quiet",
  stop_unconfirmed: "doubt",
  vanished: "doubt",
  unknown: "doubt",
};

export const tone = (call) => TONES[call.label] ?? "warn";

export const setState = (node, call) => setBadge(node, call.label, tone(call));

export const took = (call) => call.endedAt && duration(seconds(call.endedAt) - seconds(call.startedAt));
