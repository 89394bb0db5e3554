// Canvases that are drawn again for every frame: bars of numbers, and the timeline.

import { number } from "./format.js";
import { colour } from "./page.js";

const ROW = 13; // The least height, in pixels, of a bar with a name.
const LEAST_REACH = 0.1; // Or a first value near zero would fill its bar.

class Surface {
  width = 0;
  height = 0;

  constructor(canvas, onResize) {
    this.canvas = canvas;
    new ResizeObserver(([{ contentRect }]) => {
      [this.width, this.height] = [contentRect.width, contentRect.height];
      onResize();
    }).observe(canvas);
  }

  // A clean sheet, measured in the page's pixels.
  begin() {
    const [canvas, scale] = [this.canvas, devicePixelRatio];
    const [width, height] = [Math.round(this.width * scale), Math.round(this.height * scale)];
    if (canvas.width !== width || canvas.height !== height)
      Object.assign(canvas, { width, height });
    const pen = canvas.getContext("2d");
    pen.setTransform(scale, 0, 0, scale, 0, 0);
    pen.clearRect(0, 0, this.width, this.height);
    return pen;
  }
}

export class Bars extends Surface {
  #reaches = []; // They only grow, so that a length keeps its meaning.

  forget() {
    this.#reaches = [];
  }

  draw(values, bars, padding = 10) {
    const shares = values.map((value, at) => {
      this.#reaches[at] = Math.max(
        this.#reaches[at] ?? bars[at]?.[1] ?? LEAST_REACH,
        Math.abs(value),
      );
      return value / this.#reaches[at];
    });
    const pen = this.begin();
    if (values.length * ROW <= this.height - 2 * padding) this.#named(pen, shares, values, bars);
    else this.#upright(pen, shares, padding);
  }

  #named(pen, shares, values, bars) {
    const row = Math.min(38, (this.height - 20) / shares.length);
    const isNarrow = this.width < 260;
    pen.font = `${isNarrow ? 10 : 12}px Inter, system-ui, sans-serif`;
    pen.textBaseline = "middle";
    const names = bars.map(([name]) => (name.length > 18 ? `…${name.slice(-17)}` : name));
    const widest = Math.max(...names.map((name) => pen.measureText(name).width));
    const margin = isNarrow ? 6 : 14;
    const nameWidth = Math.min(widest, this.width / 3);
    const left = nameWidth + 2 * margin;
    const half = (this.width - left - margin - (isNarrow ? 42 : 58)) / 2;
    const thickness = Math.min(12, row - 4);
    shares.forEach((share, at) => {
      const y = (this.height - row * shares.length) / 2 + row * (at + 0.5);
      pen.fillStyle = colour("line");
      pen.fillRect(left, y - thickness / 2, 2 * half, thickness);
      pen.fillStyle = colour(share < 0 ? "hue-1" : "main");
      pen.fillRect(left + half, y - thickness / 2, share * half, thickness);
      pen.fillStyle = colour("quiet");
      pen.fillRect(left + half - 0.5, y - thickness / 2 - 2, 1, thickness + 4);
      pen.textAlign = "left";
      pen.fillText(names[at], margin, y, nameWidth);
      pen.fillStyle = colour("ink");
      pen.textAlign = "right";
      pen.fillText(number(values[at]), this.width - margin, y);
    });
  }

  #upright(pen, shares, padding) {
    const [column, middle] = [(this.width - 2 * padding) / shares.length, this.height / 2];
    const thickness = Math.min(0.75 * column, 22);
    pen.fillStyle = colour("line");
    pen.fillRect(padding, middle - 0.5, this.width - 2 * padding, 1);
    shares.forEach((share, at) => {
      pen.fillStyle = colour(share < 0 ? "hue-1" : "main");
      const x = padding + (at + 0.5) * column - thickness / 2;
      pen.fillRect(x, middle, thickness, -share * (middle - padding / 2));
    });
  }
}

export class Timeline extends Surface {
  frameAt(x, count) {
    return Math.floor((x / this.width) * count);
  }

  // The value of each frame, with a mark wherever the next one does not follow from it.
  draw(frames, shown) {
    const pen = this.begin();
    const values = frames.map((frame) => frame.value).filter((value) => value !== null);
    const [low, high] = [Math.min(...values), Math.max(...values)];
    const x = (at) => ((at + 0.5) / frames.length) * this.width;
    const y = (value) =>
      7 + (this.height - 14) * (high > low ? (high - value) / (high - low) : 0.5);
    pen.fillStyle = colour("line");
    pen.beginPath();
    frames.forEach((frame, at) => {
      const before = frames[at - 1];
      const follows = before?.take === frame.take && before.step + 1 === frame.step;
      if (before && !follows) pen.fillRect(x(at - 0.5), 0, 1, this.height);
      if (frame.value === null) return;
      pen[follows && before.value !== null ? "lineTo" : "moveTo"](x(at), y(frame.value));
    });
    pen.strokeStyle = colour("main");
    pen.lineWidth = 1.5;
    pen.stroke();
    pen.fillStyle = colour("ink");
    pen.fillRect(x(shown) - 1, 0, 2, this.height);
  }
}
