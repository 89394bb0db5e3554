// Show one frame: its observation, its rendered image and its numbers, all in one paint.

import { Bars } from "./canvases.js";
import { integer, number } from "./format.js";
import { byId, element, setChildren, setText } from "./page.js";

const TERMINATED = 2; // The flag in outpace_worker/envs/slots.py.
const MAX_ACTIONS_AS_TEXT = 4;
const SMALL_WIDTH = 200; // Such an image is enlarged without blur, to show the agent's pixels.

export class FrameView {
  #obsBars;
  #actionBars;

  constructor(onResize) {
    this.#obsBars = new Bars(byId("bars"), onResize);
    this.#actionBars = new Bars(byId("action-bars").firstChild, onResize);
  }

  resetScales() {
    this.#obsBars.resetScales();
    this.#actionBars.resetScales();
  }

  show(frame, bitmaps) {
    this.#showObservation(frame, bitmaps);
    this.#showRender(frame, bitmaps);
    this.#showNumbers(frame);
  }

  #showObservation({ obs_images: images, obs_numbers: numbers, bars, step }, bitmaps) {
    const names = images.map(([name]) => name);
    const box = byId("images");
    setChildren(box, names, (name) => {
      const canvas = element("canvas", { role: "img", ariaLabel: name });
      return element("div", {}, canvas, ...(names.length > 1 ? [element("span", {}, name)] : []));
    });
    box.hidden = !names.length;
    box.style.gridTemplateColumns = `repeat(${Math.ceil(Math.sqrt(names.length))}, minmax(0, 1fr))`;
    box.querySelectorAll("canvas").forEach((canvas, i) => drawBitmap(canvas, bitmaps[i]));
    byId("bars").hidden = !numbers.length;
    if (numbers.length) this.#obsBars.draw(numbers, bars);
    setText(document.querySelector("#observation .step"), `step ${integer(step)}`);
  }

  #showRender({ rendered, render_problem: problem, step }, bitmaps) {
    const canvas = document.querySelector("#render canvas");
    canvas.hidden = !rendered;
    if (rendered) drawBitmap(canvas, bitmaps.at(-1));
    byId("render-problem").hidden = Boolean(rendered);
    setText(byId("render-problem"), problem);
    setText(document.querySelector("#render .step"), rendered ? `step ${integer(step)}` : "");
  }

  #showNumbers(frame) {
    const { step, action, reward, value, is_exact: isExact, end_flags: flags } = frame;
    const useBars = action !== null && action.length > MAX_ACTIONS_AS_TEXT;
    const end = flags & TERMINATED ? "terminated" : "truncated";
    byId("action").hidden = useBars;
    byId("action-bars").hidden = !useBars;
    if (useBars) this.#actionBars.draw(action, [], 0);
    else setText(byId("action"), action ? actionText(frame) : `none: ${end}`);
    setText(byId("step"), integer(step));
    setText(byId("reward"), number(reward));
    setText(byId("value"), (value === null || isExact ? "" : "≈ ") + number(value));
  }
}

function actionText({ action, action_parts: parts }) {
  const remaining = action.map(number);
  return parts
    .map(([name, size]) => `${name} ${remaining.splice(0, size).join(", ")}`.trim())
    .join(" · ");
}

function drawBitmap(canvas, bitmap) {
  const { width, height } = bitmap;
  if (canvas.width !== width || canvas.height !== height) {
    Object.assign(canvas, { width, height });
    canvas.classList.toggle("small", width <= SMALL_WIDTH);
  }
  canvas.getContext("2d", { alpha: false }).drawImage(bitmap, 0, 0);
}
