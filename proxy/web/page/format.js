// Numbers as words, and elements from data. Text only ever becomes a text node or an attribute's
// value, so no name can be taken for markup.

const short = (value) => String(Number(value.toFixed(value < 10 ? 2 : value < 100 ? 1 : 0)));

export const count = (value) => (value >= 1000 ? Math.round(value).toLocaleString("en") : short(value));
export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
export const percent = (part, whole) => `${whole > 0 ? (100 * part) / whole : 0}%`;
export const sum = (items, of) => items.reduce((total, item) => total + (of(item) || 0), 0);

export function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 5);
  return bytes > 0 ? short(bytes / 1024 ** power) + "BKMGTP"[power] : "0";
}

export function duration(seconds) {
  if (seconds < 0.9995) return seconds > 0 ? `${short(seconds * 1000)} ms` : "0 s";
  if (seconds < 120) return `${Number(seconds.toFixed(1))} s`;
  if (seconds < 7200) return `${Number((seconds / 60).toFixed(1))} min`;
  return `${Number((seconds / 3600).toFixed(1))} h`;
}

export function clock(unix, parts = { hour: "2-digit", minute: "2-digit", second: "2-digit" }) {
  return new Date(unix * 1000).toLocaleString(undefined, { hourCycle: "h23", ...parts });
}

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style") Object.assign(element.style, value);
    else if (value !== undefined) element.setAttribute(name, value);
  }
  element.append(...children.flat(2).filter((child) => child || child === 0));
  return element;
}

// html("td.number", {title: "..."}, children...): the attributes are optional.
export function html(tag, ...rest) {
  const [name, ...classes] = tag.split(".");
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  return fill(document.createElement(name), { class: classes.join(" "), ...attributes }, rest);
}

export function svg(name, attributes, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", name), attributes, children);
}

function copyAttributes(to, from) {
  for (const name of to.getAttributeNames()) if (!from.hasAttribute(name)) to.removeAttribute(name);
  for (const { name, value } of from.attributes) {
    if (name === "style") to.style.cssText = value;
    else to.setAttribute(name, value);
  }
}

// Give `parent` these children by changing only what differs, so that a selection, a tooltip or a
// half-made click outlasts the next refresh.
export function show(parent, ...children) {
  const wanted = children.flat().filter(Boolean);
  wanted.forEach((node, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(node);
    else if (old.nodeName !== node.nodeName) old.replaceWith(node);
    else if (old.isEqualNode(node)) return;
    else if (old.nodeType === Node.TEXT_NODE) old.data = node.data;
    else {
      copyAttributes(old, node);
      show(old, [...node.childNodes]);
    }
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

export const note = (...text) => html("p.note", ...text);
