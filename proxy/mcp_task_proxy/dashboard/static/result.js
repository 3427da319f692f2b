// A result's parts: text, JSON, images and files.

import { count, element, size } from "./text.js";

const LONGEST_TEXT = 100_000;
const MOST_PARTS = 200;

export function partNodes(parts, name) {
  const shown = parts.slice(0, MOST_PARTS);
  const nodes = shown.map((part, index) => (part.kind === "binary" ? binary(part, `${name}-${index + 1}`) : prose(part)));
  if (parts.length > MOST_PARTS) {
    nodes.push(element("figure"));
    nodes.at(-1).append(element("figcaption", `${count(parts.length - MOST_PARTS)} more parts are in the download.`));
  }
  return nodes;
}

function prose({ form, text }) {
  const figure = element("figure");
  figure.append(element("pre", text.slice(0, LONGEST_TEXT), form));
  if (text.length > LONGEST_TEXT) {
    figure.append(element("figcaption", `${count(text.length - LONGEST_TEXT)} more characters are in the download.`));
  }
  return figure;
}

function binary({ mimeType, uri, data }, name) {
  const figure = element("figure");
  const [, type, subtype] = /^(\w+)\/([\w.+-]+)/.exec(mimeType.toLowerCase()) ?? [];
  const bytes = Math.floor((data.replace(/==?$/, "").length * 3) / 4);
  const label = element("span", [uri, mimeType, size(bytes)].filter(Boolean).join(" · "));
  const complain = (words) => label.replaceChildren(element("span", `${mimeType} · ${words}`));

  if (type === "image") {
    // Not a blob: an SVG in one would share this page's origin when opened in a tab of its own.
    const image = Object.assign(new Image(), { alt: "An image in the result", src: `data:image/${subtype};base64,${data}` });
    image.onerror = () => {
      image.remove();
      complain("cannot be shown as an image");
    };
    figure.append(image);
  }

  const button = element("button", "Save");
  button.onclick = () => {
    const extension = /^[a-z0-9]{1,4}(?=\+|$)/.exec(subtype ?? "")?.[0] ?? "bin";
    try {
      save(decoded(data), `${name}.${extension}`);
    } catch {
      complain("not valid base64");
    }
  };
  figure.appendChild(element("figcaption")).append(label, button);
  return figure;
}

function decoded(base64) {
  const characters = atob(base64);
  return new Uint8Array(characters.length).map((_, index) => characters.charCodeAt(index));
}

export function save(content, fileName) {
  const href = URL.createObjectURL(new Blob([content], { type: "application/octet-stream" }));
  Object.assign(element("a"), { href, download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
