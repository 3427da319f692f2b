// A result's parts: text, JSON, images and files.

import { count, element, size } from "./text.js";

const MOST_PARTS = 200;

/** `saveText(index, fileName)` fetches the whole of a text, of which the page may have only the start and the end. */
export function partNodes(parts, callId, saveText) {
  const nodes = parts.slice(0, MOST_PARTS).map((part, index) => {
    const stem = `${callId}-${index + 1}`;
    return part.kind === "binary" ? binary(part, stem) : prose(part, stem, (name) => saveText(index, name));
  });
  if (parts.length > MOST_PARTS) {
    nodes.push(element("figure"));
    nodes.at(-1).append(element("figcaption", `${count(parts.length - MOST_PARTS)} more parts are in the download.`));
  }
  return nodes;
}

function prose({ form, text, leftOut, end, uri, name }, stem, saveAs) {
  const figure = element("figure", "", leftOut ? "split" : "");
  figure.append(element("pre", text, form));
  if (leftOut) figure.append(element("p", `${count(leftOut)} characters are left out here`, "gap"), element("pre", end, `${form} end`));
  const button = element("button", "Save");
  button.onclick = () => saveAs(name || `${stem}.${form === "json" ? "json" : "txt"}`);
  figure.appendChild(element("figcaption")).append(element("span", uri || (form === "json" ? "JSON" : "Text")), button);
  return figure;
}

function binary({ mimeType, uri, name, data }, stem) {
  const figure = element("figure");
  const [, type, subtype] = /^(\w+)\/([\w.+-]+)/.exec(mimeType.toLowerCase()) ?? [];
  const bytes = Math.floor((data.replace(/==?$/, "").length * 3) / 4);
  const label = element("span", [uri, mimeType, size(bytes)].filter(Boolean).join(" · "));
  const complain = (words) => label.replaceChildren(element("span", `${mimeType} · ${words}`));

  if (type === "image") {
    // This is a data URL because an SVG at a blob URL, opened in a tab of its own, could run scripts as this page.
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
      save(decoded(data), name || `${stem}.${extension}`);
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
