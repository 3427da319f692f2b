// The table's rows. Each lasts as long as its call is listed, so that an update takes neither focus nor selection.

import { seconds, setBadge, took, tone } from "./call.js";
import { byId, duration, setText } from "./text.js";

const body = byId("rows");
const opener = (row) => row?.querySelector("button");

export function showRows(calls, now) {
  const focused = body.contains(document.activeElement) ? document.activeElement : null;
  const position = focused?.closest("tr").sectionRowIndex;
  const known = new Map([...body.rows].map((row) => [row.dataset.id, row]));
  const rows = calls.map((call) => fill(known.get(call.callId) ?? newRow(call), call, now));

  for (const row of known.values()) if (!rows.includes(row)) row.remove();
  rows.forEach((row, index) => body.rows[index] === row || body.insertBefore(row, body.rows[index] ?? null));

  if (focused) (focused.isConnected ? focused : opener(rows[position] ?? rows.at(-1)))?.focus({ preventScroll: true });
  if (!tabStop() && rows.length) opener(rows[0]).tabIndex = 0;
}

function newRow(call) {
  const row = byId("row").content.firstElementChild.cloneNode(true);
  row.dataset.id = call.callId;
  opener(row).tabIndex = -1;
  return row;
}

function fill(row, call, now) {
  const field = (name) => row.querySelector(`[data-field=${name}]`);
  const words = {
    tool: call.tool || "(no name)",
    arguments: call.arguments.join("  ") || call.callId.slice(0, 8),
    caller: call.caller || "—",
    upstream: call.upstream || call.upstreamUrl,
    status: call.headline,
    client: call.client,
    age: `${duration(now - seconds(call.startedAt))} ago`,
    took: call.endedAt ? `took ${took(call)}` : "",
  };
  for (const [name, value] of Object.entries(words)) setText(field(name), value);
  setBadge(field("state"), call);
  Object.assign(row.dataset, { client: call.client, lock: call.lock, tone: tone(call) });
  row.classList.toggle("attention", call.needsAttention);
  return row;
}

// The table is one stop for Tab. Inside it, the arrows move.
const tabStop = () => body.querySelector("[tabindex='0']");

export const focusRows = () => tabStop()?.focus();

body.addEventListener("focusin", ({ target }) => {
  tabStop()?.setAttribute("tabindex", -1);
  target.tabIndex = 0;
});

body.addEventListener("keydown", (event) => {
  const row = event.target.closest("tr");
  const moves = {
    ArrowDown: row.nextElementSibling,
    ArrowUp: row.previousElementSibling,
    Home: body.firstElementChild,
    End: body.lastElementChild,
  };
  if (!(event.key in moves)) return;
  event.preventDefault();
  opener(moves[event.key])?.focus();
});

export function onOpen(open) {
  body.addEventListener("click", ({ target }) => {
    const row = target.closest("tr");
    const selecting = target !== opener(row) && !getSelection().isCollapsed && row.contains(getSelection().anchorNode);
    if (selecting) return;
    opener(row).focus();
    open(row.dataset.id);
  });
}
