// Small helpers for the document. Text from a run only ever goes in as text.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function dot(colour) {
  const made = element("span", { className: "dot" });
  made.style.background = colour;
  return made;
}

// Unchanged text is left alone, so that it can be selected while the page updates.
export function write(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

const built = new WeakMap();

export function fill(node, items, build) {
  const key = JSON.stringify(items);
  if (built.get(node) === key) return;
  built.set(node, key);
  node.replaceChildren(...items.map(build));
}

export const hue = (at) => `var(--hue-${at % 8})`;

const colours = new Map();
const darkness = matchMedia("(prefers-color-scheme: dark)");
export const onThemeChange = (listener) => darkness.addEventListener("change", listener);
onThemeChange(() => colours.clear());

// For a canvas, which knows nothing of style sheets.
export function colour(name) {
  if (!colours.has(name)) {
    colours.set(name, getComputedStyle(document.body).getPropertyValue(`--${name}`).trim());
  }
  return colours.get(name);
}

export const sleep = (seconds) => new Promise((wake) => setTimeout(wake, 1000 * seconds));
export const clock = () => performance.now() / 1000;
