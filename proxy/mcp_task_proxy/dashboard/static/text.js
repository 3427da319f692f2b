// Putting words on the page. Names, statuses and results come from clients and servers, so they only become text nodes.

export const byId = (id) => document.getElementById(id);

const INVISIBLE = /(?![\t\n\r])[\p{Cc}\p{Bidi_Control}]/gu;

/** Spell out the characters that would hide or reorder their neighbours. */
const visible = (words) => words.replace(INVISIBLE, (each) => `\\u${each.charCodeAt(0).toString(16).padStart(4, "0")}`);

/** Set a node's text. An unchanged node is left alone, so that an update keeps the reader's selection. */
export function setText(node, words) {
  const shown = visible(words);
  if (node.textContent !== shown) node.textContent = shown;
}

export function element(tag, words = "", className = "") {
  const node = Object.assign(document.createElement(tag), { className });
  setText(node, words);
  return node;
}

/** Show a message, or hide its node if there is none. */
export function setNotice(node, words) {
  setText(node, words);
  node.hidden = !words;
}

/** Fill a <dl> from [term, value, class] rows. A row with no value is left out. */
export function setFacts(list, facts) {
  const known = facts.filter(([, value]) => value);
  while (list.children.length > 2 * known.length) list.lastChild.remove();
  while (list.children.length < 2 * known.length) list.append(element("dt"), element("dd"));
  known.forEach(([term, value, className = ""], index) => {
    setText(list.children[2 * index], term);
    setText(list.children[2 * index + 1], value);
    list.children[2 * index + 1].className = className;
  });
}

export const count = (number) => number.toLocaleString("en");

export function duration(seconds) {
  const whole = Math.max(0, Math.floor(seconds));
  if (whole < 60) return `${whole}s`;
  if (whole < 3600) return `${Math.floor(whole / 60)}m ${whole % 60}s`;
  if (whole < 86400) return `${Math.floor(whole / 3600)}h ${Math.floor(whole / 60) % 60}m`;
  return `${Math.floor(whole / 86400)}d ${Math.floor(whole / 3600) % 24}h`;
}

export function size(bytes) {
  if (bytes < 1024) return `${bytes} bytes`;
  return bytes < 1024 ** 2 ? `${(bytes / 1024).toFixed(1)} KiB` : `${(bytes / 1024 ** 2).toFixed(1)} MiB`;
}

export const seconds = (time) => Date.parse(time) / 1000;

export const moment = (time) => time && new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "long" });

export const stateName = (state) => state.replaceAll("_", " ");

export function setBadge(node, state, tone) {
  setText(node, stateName(state));
  node.dataset.tone = tone;
}

/** Give a parent one child for each item, and return them. A child lasts as long as its key, and so does its focus. */
export function setChildren(parent, items, keyOf, create) {
  const known = new Map([...parent.children].map((child) => [child.dataset.id, child]));
  const children = items.map((item) => {
    const child = known.get(keyOf(item)) ?? create(item);
    child.dataset.id = keyOf(item);
    return child;
  });
  const focused = parent.contains(document.activeElement) ? document.activeElement : null;
  for (const child of known.values()) if (!children.includes(child)) child.remove();
  children.forEach((child, index) => parent.children[index] === child || parent.insertBefore(child, parent.children[index] ?? null));
  if (focused?.isConnected) focused.focus({ preventScroll: true }); // Moving a node takes the focus from it.
  return children;
}

export const fromTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);
