// The table's rows. Each lasts as long as its call is listed, so that an update takes neither focus nor selection.

import { setState, took, tone } from "./call.js";
import { byId, duration, element, fromTemplate, seconds, setChildren, setText } from "./text.js";

const body = byId("rows");
const sheet = byId("sheet");
const opener = (row) => row?.querySelector("button");

/** The position of the row that last had the focus. */
let position = 0;

export function showRows(calls, now) {
  const focused = body.contains(document.activeElement) ? document.activeElement : null;
  const rows = setChildren(body, calls, (call) => call.callId, newRow);
  rows.forEach((row, index) => fill(row, calls[index], now));
  if (focused && !focused.isConnected) focusTable();
  if (!tabStop() && rows.length) opener(rows[position] ?? rows.at(-1)).tabIndex = 0;
}

function newRow() {
  const row = fromTemplate("row");
  opener(row).tabIndex = -1;
  return row;
}

function fill(row, call, now) {
  const field = (name) => row.querySelector(`[data-field=${name}]`);
  const words = {
    tool: call.tool || "(no name)",
    caller: call.caller || "—",
    upstream: call.upstream || call.upstreamUrl,
    status: call.headline,
    client: call.client,
    age: `${duration(now - seconds(call.startedAt))} ago`,
    took: call.endedAt ? `took ${took(call)}` : "",
  };
  for (const [name, value] of Object.entries(words)) setText(field(name), value);
  const shown = call.arguments.length ? call.arguments : [call.callId.slice(0, 8)];
  setChildren(field("arguments"), shown, String, (argument) => element("span", argument));
  setState(field("state"), call);
  Object.assign(row.dataset, { client: call.client, lock: call.lock, tone: tone(call) });
  row.classList.toggle("attention", call.needsAttention);
}

// The whole table is one stop for the Tab key. Inside it, the arrow keys move.
const tabStop = () => body.querySelector("[tabindex='0']");

export const focusRows = () => tabStop()?.focus();

/** When the focused row has left, the table itself takes the focus. On a neighbour, Enter would open the wrong call. */
export const focusTable = () => sheet.focus({ preventScroll: true });

body.addEventListener("focusin", ({ target }) => {
  tabStop()?.setAttribute("tabindex", -1);
  target.tabIndex = 0;
  position = target.closest("tr").sectionRowIndex;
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
    const isSelecting = target !== opener(row) && !getSelection().isCollapsed && row.contains(getSelection().anchorNode);
    if (isSelecting) return;
    opener(row).focus();
    open(row.dataset.id);
  });
}
