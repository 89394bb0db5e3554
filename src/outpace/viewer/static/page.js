// Small DOM helpers. Text from a run is always inserted as text, never as HTML.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export function dot(colour) {
  const node = element("span", { className: "dot" });
  node.style.background = colour;
  return node;
}

// Unchanged text is left alone, so that it can be selected while the page updates.
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

const lastItems = new WeakMap();

// Builds a child for each item, unless the items are the same as last time.
export function setChildren(node, items, build) {
  const key = JSON.stringify(items);
  if (lastItems.get(node) === key) return;
  lastItems.set(node, key);
  node.replaceChildren(...items.map(build));
}

const colours = new Map();
const darkMode = matchMedia("(prefers-color-scheme: dark)");
export const onThemeChange = (listener) => darkMode.addEventListener("change", listener);
onThemeChange(() => colours.clear());

// Looks up a CSS colour for a canvas, which cannot use CSS variables.
export function colour(name) {
  if (!colours.has(name)) {
    colours.set(name, getComputedStyle(document.body).getPropertyValue(`--${name}`).trim());
  }
  return colours.get(name);
}

// After the theme's own colours, turning by the golden angle never repeats a hue.
export function groupColour(i) {
  if (i < 8) return colour(`hue-${i}`);
  const context = new OffscreenCanvas(1, 1).getContext("2d");
  context.fillStyle = `hsl(${i * 137.5}, 60%, ${i % 2 ? 42 : 58}%)`;
  return context.fillStyle; // As #rrggbb, which Bokeh reads.
}

export const sleep = (seconds) => new Promise((resolve) => setTimeout(resolve, 1000 * seconds));
export const clock = () => performance.now() / 1000;
