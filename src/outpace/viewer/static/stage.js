// Show one frame: both views and its numbers, all within one paint.

import { Bars } from "./drawing.js";
import { number, whole } from "./format.js";
import { byId, element, fill, write } from "./page.js";

const TERMINATED = 2;
const MOST_WRITTEN_ACTIONS = 4;
const DEAR = 0.03; // Seconds for a frame.
const SMALL = 200; // A picture this narrow is enlarged without blur, to show what the agent gets.

export class Stage {
  #bars;
  #actionBars;

  constructor(onResize) {
    this.#bars = new Bars(byId("bars"), onResize);
    this.#actionBars = new Bars(byId("action-bars").firstChild, onResize);
  }

  forget() {
    this.#bars.forget();
    this.#actionBars.forget();
  }

  show(frame) {
    this.#observation(frame);
    this.#scene(frame);
    this.#readout(frame);
  }

  #observation(frame) {
    const [box, names] = [byId("pictures"), frame.views.map(([name]) => name)];
    fill(box, names, (name) => {
      const canvas = element("canvas", { role: "img", ariaLabel: name });
      return element("div", {}, canvas, ...(names.length > 1 ? [element("span", {}, name)] : []));
    });
    box.hidden = !names.length;
    box.style.gridTemplateColumns = `repeat(${Math.ceil(Math.sqrt(names.length))}, minmax(0, 1fr))`;
    box.querySelectorAll("canvas").forEach((canvas, at) => paint(canvas, frame.pictures[at]));
    byId("bars").hidden = !frame.numbers.length;
    if (frame.numbers.length) this.#bars.draw(frame.numbers, frame.bars);
    write(document.querySelector("#observation .step"), `step ${whole(frame.step)}`);
  }

  #scene(frame) {
    const [canvas, hasScene] = [document.querySelector("#scene canvas"), frame.scene !== null];
    canvas.hidden = !hasScene;
    if (hasScene) paint(canvas, frame.pictures.at(-1));
    byId("why-no-scene").hidden = hasScene;
    write(byId("why-no-scene"), frame.why_no_scene);
    const cost =
      frame.cost > DEAR ? ` · ${whole(1000 * frame.cost)} ms to draw, so clips are rare` : "";
    write(
      document.querySelector("#scene .step"),
      hasScene ? `step ${whole(frame.step)}${cost}` : "",
    );
  }

  #readout({ step, action, parts, reward, value, is_exact: isExact, ending }) {
    const isDrawn = action !== null && action.length > MOST_WRITTEN_ACTIONS;
    const end = ending & TERMINATED ? "terminated" : "truncated";
    byId("action").hidden = isDrawn;
    byId("action-bars").hidden = !isDrawn;
    if (isDrawn) this.#actionBars.draw(action, [], 0);
    else write(byId("action"), action === null ? `none: ${end}` : inWords(action, parts));
    write(byId("step"), whole(step));
    write(byId("reward"), number(reward));
    write(byId("value"), (value === null || isExact ? "" : "≈ ") + number(value));
  }
}

function inWords(action, parts) {
  const left = action.map(number);
  return parts
    .map(([name, size]) => `${name} ${left.splice(0, size).join(", ")}`.trim())
    .join(" · ");
}

function paint(canvas, picture) {
  const { width, height } = picture;
  if (canvas.width !== width || canvas.height !== height) {
    Object.assign(canvas, { width, height });
    canvas.classList.toggle("small", width <= SMALL);
  }
  canvas.getContext("2d", { alpha: false }).drawImage(picture, 0, 0);
}
