// Putting words on the page. Names, statuses and results are others' words: they only ever become text nodes.

export const byId = (id) => document.getElementById(id);

const INVISIBLE = /(?![\t\n\r])[\p{Cc}\p{Bidi_Control}]/gu;

/** Spell out the characters that would hide or reorder their neighbours. */
const visible = (words) => words.replace(INVISIBLE, (each) => `\\u${each.charCodeAt(0).toString(16).padStart(4, "0")}`);

/** Leaves an unchanged node alone, so that an update keeps the reader's selection. */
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

/** Fill a <dl> from [term, value, class] rows, less those with no value. */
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
