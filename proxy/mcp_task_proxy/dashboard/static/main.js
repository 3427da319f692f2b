// The page: filters, paging and the refresh. The filters and the open call live in the URL, so a reload keeps them.

import { NO_ANSWER, get, takeToken } from "./api.js";
import { closeDetails, onClose, openDetails, refreshDetails } from "./details.js";
import { onOpenHolder, showLocks } from "./locks.js";
import { hideStatus, showStatus } from "./status.js";
import { focusRows, focusTable, onOpen, showRows } from "./table.js";
import { byId, count, element, setText, stateName } from "./text.js";

const REFRESH_MS = 1000;
const PATIENCE_MS = 3000;

const filters = byId("filters");
let page = 1;
let paused = false;
let refreshTimer = 0;
let hangTimer = 0;
let latest = 0;

function query() {
  const chosen = [...new FormData(filters), ["page", page > 1 ? page : ""]];
  return new URLSearchParams(chosen.filter(([name, value]) => value && !(name === "view" && value === "all")));
}

function address(callId = "") {
  const search = String(query());
  return location.pathname + (search && `?${search}`) + (callId && `#call=${encodeURIComponent(callId)}`);
}

/** Pausing stops only the timer's updates of the table. An open panel and the notice keep following the store. */
async function refresh({ byTimer = false } = {}) {
  const turn = ++latest;
  clearTimeout(refreshTimer);
  hangTimer ||= setTimeout(() => showStatus({ notices: [NO_ANSWER], stale: true, paused }), PATIENCE_MS);
  refreshDetails();
  const [listing, error] = await get(`calls?${query()}`).then((body) => [body], (failure) => [null, failure]);
  clearTimeout(hangTimer);
  hangTimer = 0;
  if (turn !== latest) return;

  byId("locked").hidden = error?.status !== 401;
  if (error?.status === 401) return showNothing();
  const updatesTable = listing && !(paused && byTimer);
  if (updatesTable) show(listing);
  const { notices, stale } = listing ?? { notices: [error.message.replace(/[^.?]$/, "$&.")], stale: true };
  showStatus({ notices, stale, paused, readAt: updatesTable ? listing.goodAt : null });
  if (!document.hidden) refreshTimer = setTimeout(refresh, REFRESH_MS, { byTimer: true });
}

function show(listing) {
  page = listing.page;
  byId("calls").hidden = false;
  setText(byId("store"), listing.store);
  for (const node of filters.querySelectorAll("[data-count]")) {
    setText(node, count(listing.counts[node.dataset.count]));
    node.classList.toggle("some", listing.counts[node.dataset.count] > 0);
  }
  document.title = `${listing.counts.attention ? `(${count(listing.counts.attention)}) ` : ""}Calls · mcp-task-proxy`;
  for (const [name, values] of Object.entries(listing.choices)) offer(filters.elements[name], values);

  showRows(listing.calls, listing.now);
  const isLocksView = filters.elements.view.value === "locks";
  showLocks(listing.locks, listing.now);
  byId("locks").hidden = !isLocksView;
  byId("sheet").hidden = isLocksView && !listing.matching;
  byId("table").hidden = byId("pager").hidden = !listing.matching;
  byId("no-calls").hidden = listing.stored > 0;
  setText(byId("no-calls-heading"), listing.notices.length ? "The store has no calls" : "No calls yet");
  byId("no-match").hidden = listing.matching > 0 || !listing.stored || listing.scanning;
  byId("scanning").hidden = !listing.scanning;

  const { skipped, calls, matching, pages } = listing;
  setText(byId("range"), `${count(skipped + 1)}–${count(skipped + calls.length)} of ${count(matching)}`);
  // A `disabled` button would lose the keyboard's focus on reaching the last page, so these use `aria-disabled`.
  byId("previous").ariaDisabled = page === 1;
  byId("next").ariaDisabled = page === pages;
  byId("previous").hidden = byId("next").hidden = pages === 1;
}

function showNothing() {
  closeDetails();
  showRows([], 0);
  setText(byId("store"), "");
  showLocks([], 0);
  byId("calls").hidden = true;
  hideStatus();
}

/** Set a menu's choices. What is chosen stays, even when no call has it any more. */
function offer(menu, values, chosen = menu.value) {
  const wanted = !chosen || values.includes(chosen) ? values : [...values, chosen];
  const [any, ...offered] = menu.options;
  if (wanted.length !== offered.length || wanted.some((value, index) => value !== offered[index].value)) {
    const label = menu.name === "state" ? stateName : String;
    menu.replaceChildren(any, ...wanted.map((value) => Object.assign(element("option", label(value)), { value })));
  }
  if (menu.value !== chosen) menu.value = chosen;
}

/** Each change is a step in the browser's history, so that Back undoes it. A run of keystrokes is one step. */
function goTo(number, { typed = false } = {}) {
  page = number;
  history[typed && history.state?.typed ? "replaceState" : "pushState"]({ typed }, "", address());
  return refresh();
}

function followAddress() {
  takeToken();
  const given = new URLSearchParams(location.search);
  filters.elements.view.value = given.get("view") ?? "all";
  filters.elements.search.value = given.get("search") ?? "";
  for (const menu of filters.querySelectorAll("select")) offer(menu, [], given.get(menu.name) ?? "");
  page = Math.max(1, parseInt(given.get("page")) || 1);

  const callId = new URLSearchParams(location.hash.slice(1)).get("call");
  if (callId) openDetails(callId);
  else closeDetails();
  refresh();
}

filters.addEventListener("input", ({ target }) => goTo(1, { typed: target === filters.elements.search }));
filters.addEventListener("submit", (event) => event.preventDefault());
filters.addEventListener("reset", () => {
  filters.elements.search.focus();
  setTimeout(goTo, 0, 1); // The browser clears the fields only after this event.
});
filters.elements.search.addEventListener("keydown", (event) => {
  if (event.key !== "ArrowDown") return;
  event.preventDefault();
  focusRows();
});

for (const [id, step] of [["previous", -1], ["next", 1]]) {
  byId(id).addEventListener("click", async () => {
    if (byId(id).ariaDisabled === "true") return;
    await goTo(Math.max(1, page + step));
    scrollTo(0, 0);
  });
}

byId("live").addEventListener("click", () => {
  paused = !paused;
  refresh();
});

/** The panel is a step in the browser's history, so that a phone's Back closes it. */
function openCall(callId) {
  history.pushState({ isPanel: true }, "", address(callId));
  openDetails(callId);
}

onOpen(openCall);
onOpenHolder(openCall);
onClose(() => {
  closeDetails();
  if (history.state?.isPanel) history.back();
  else history.replaceState(null, "", address());
  const focused = document.activeElement;
  if (focused === document.body || focused.closest("dialog")) focusTable();
});
document.addEventListener("acted", () => refresh());

document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || document.querySelector("dialog[open]")) return;
  if (event.key === "/" && event.target !== filters.elements.search) filters.elements.search.focus();
  else if (["ArrowDown", "ArrowUp"].includes(event.key) && [document.body, byId("sheet")].includes(event.target)) focusRows();
  else return;
  event.preventDefault();
});
document.addEventListener("visibilitychange", () => document.hidden || refresh({ byTimer: true }));
addEventListener("popstate", followAddress);

followAddress();
