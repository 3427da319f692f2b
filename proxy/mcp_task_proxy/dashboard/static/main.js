// The page: filters, paging and the refresh. The filters and the open call live in the URL, so a reload keeps them.

import { get, takeToken } from "./api.js";
import { stateName } from "./call.js";
import { closeDetails, onClose, openDetails, refreshDetails } from "./details.js";
import { focusRows, onOpen, showRows } from "./table.js";
import { byId, count, element, setNotice, setText } from "./text.js";

const REFRESH_MS = 1000;

const filters = byId("filters");
let page = 1;
let paused = false;
let troubled = false;
let timer = 0;
let latest = 0;

function query() {
  const chosen = [...new FormData(filters), ["page", page > 1 ? page : ""]];
  return new URLSearchParams(chosen.filter(([name, value]) => value && !(name === "view" && value === "all")));
}

function address(callId = "") {
  const search = String(query());
  return location.pathname + (search && `?${search}`) + (callId && `#call=${encodeURIComponent(callId)}`);
}

async function refresh() {
  const turn = ++latest;
  clearTimeout(timer);
  refreshDetails();
  const [listing, error] = await get(`calls?${query()}`).then((body) => [body], (error) => [null, error]);
  if (turn !== latest) return;

  byId("locked").hidden = error?.status !== 401;
  if (error?.status === 401) return showNothing();
  if (listing) show(listing);
  troubled = Boolean(error);
  setNotice(byId("trouble"), troubled ? `Not up to date. ${error.message}` : "");
  showLiveness();
  if (!paused && !document.hidden) timer = setTimeout(refresh, REFRESH_MS);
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
  byId("table").hidden = byId("pager").hidden = !listing.matching;
  byId("no-calls").hidden = listing.counts.all > 0;
  byId("no-match").hidden = listing.matching > 0 || !listing.counts.all;

  const { skipped, calls, matching, pages } = listing;
  setText(byId("range"), `${count(skipped + 1)}–${count(skipped + calls.length)} of ${count(matching)}`);
  // Not `disabled`, which would drop the keyboard's focus on the last page.
  byId("previous").ariaDisabled = page === 1;
  byId("next").ariaDisabled = page === pages;
  byId("previous").hidden = byId("next").hidden = pages === 1;
}

function showNothing() {
  closeDetails();
  showRows([], 0);
  setText(byId("store"), "");
  byId("calls").hidden = byId("live").hidden = byId("trouble").hidden = true;
}

function showLiveness() {
  const state = paused ? "Paused" : troubled ? "Retrying" : "Live";
  setNotice(byId("live"), state);
  byId("live").dataset.tone = { Paused: "quiet", Retrying: "bad", Live: "good" }[state];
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

function goTo(number) {
  page = number;
  history.replaceState(null, "", address());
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

filters.addEventListener("input", () => goTo(1));
filters.addEventListener("submit", (event) => event.preventDefault());
filters.addEventListener("reset", () => {
  filters.elements.search.focus();
  setTimeout(goTo, 0, 1); // the fields are cleared after this event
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

onOpen((callId) => {
  history.pushState(null, "", address(callId)); // so that a phone's Back closes the panel
  openDetails(callId);
});
onClose(() => {
  closeDetails();
  history.replaceState(null, "", address());
  if (document.activeElement === document.body) focusRows();
});

document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || document.querySelector("dialog[open]")) return;
  if (event.key === "/" && event.target !== filters.elements.search) filters.elements.search.focus();
  else if (event.key === "ArrowDown" && event.target === document.body) focusRows();
  else return;
  event.preventDefault();
});
document.addEventListener("visibilitychange", () => document.hidden || paused || refresh());
addEventListener("popstate", followAddress);

followAddress();
