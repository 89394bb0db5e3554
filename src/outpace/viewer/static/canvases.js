// Canvases that are redrawn for every frame: bars of numbers, and the timeline.

import { number } from "./format.js";
import { colour } from "./page.js";

const MIN_ROW_HEIGHT = 13; // Pixels, for a bar with a name.
const MIN_LIMIT = 0.1; // Without it, a first value near zero would fill its bar.

class ResizingCanvas {
  width = 0;
  height = 0;

  constructor(canvas, onResize) {
    this.canvas = canvas;
    new ResizeObserver(([{ contentRect }]) => {
      [this.width, this.height] = [contentRect.width, contentRect.height];
      onResize();
    }).observe(canvas);
  }

  // Clears the canvas, and returns a context that measures in CSS pixels.
  clear() {
    const [canvas, scale] = [this.canvas, devicePixelRatio];
    const [width, height] = [Math.round(this.width * scale), Math.round(this.height * scale)];
    if (canvas.width !== width || canvas.height !== height)
      Object.assign(canvas, { width, height });
    const ctx = canvas.getContext("2d");
    ctx.setTransform(scale, 0, 0, scale, 0, 0);
    ctx.clearRect(0, 0, this.width, this.height);
    return ctx;
  }
}

export class Bars extends ResizingCanvas {
  #limits = []; // These only grow, so that a bar's length means the same in every frame.

  resetScales() {
    this.#limits = [];
  }

  draw(values, bars, padding = 10) {
    const fractions = values.map((value, i) => {
      this.#limits[i] = Math.max(this.#limits[i] ?? bars[i]?.[1] ?? MIN_LIMIT, Math.abs(value));
      return value / this.#limits[i];
    });
    const ctx = this.clear();
    if (values.length * MIN_ROW_HEIGHT <= this.height - 2 * padding)
      this.#drawNamed(ctx, fractions, values, bars);
    else this.#drawVertical(ctx, fractions, padding);
  }

  #drawNamed(ctx, fractions, values, bars) {
    const row = Math.min(38, (this.height - 20) / fractions.length);
    const isNarrow = this.width < 260;
    ctx.font = `${isNarrow ? 10 : 12}px Inter, system-ui, sans-serif`;
    ctx.textBaseline = "middle";
    const names = bars.map(([name]) => (name.length > 18 ? `…${name.slice(-17)}` : name));
    const widest = Math.max(...names.map((name) => ctx.measureText(name).width));
    const margin = isNarrow ? 6 : 14;
    const nameWidth = Math.min(widest, this.width / 3);
    const left = nameWidth + 2 * margin;
    const half = (this.width - left - margin - (isNarrow ? 42 : 58)) / 2;
    const thickness = Math.min(12, row - 4);
    fractions.forEach((fraction, i) => {
      const y = (this.height - row * fractions.length) / 2 + row * (i + 0.5);
      ctx.fillStyle = colour("line");
      ctx.fillRect(left, y - thickness / 2, 2 * half, thickness);
      ctx.fillStyle = colour(fraction < 0 ? "hue-1" : "main");
      ctx.fillRect(left + half, y - thickness / 2, fraction * half, thickness);
      ctx.fillStyle = colour("muted");
      ctx.fillRect(left + half - 0.5, y - thickness / 2 - 2, 1, thickness + 4);
      ctx.textAlign = "left";
      ctx.fillText(names[i], margin, y, nameWidth);
      ctx.fillStyle = colour("text");
      ctx.textAlign = "right";
      ctx.fillText(number(values[i]), this.width - margin, y);
    });
  }

  #drawVertical(ctx, fractions, padding) {
    const [column, middle] = [(this.width - 2 * padding) / fractions.length, this.height / 2];
    const thickness = Math.min(0.75 * column, 22);
    ctx.fillStyle = colour("line");
    ctx.fillRect(padding, middle - 0.5, this.width - 2 * padding, 1);
    fractions.forEach((fraction, i) => {
      ctx.fillStyle = colour(fraction < 0 ? "hue-1" : "main");
      const x = padding + (i + 0.5) * column - thickness / 2;
      ctx.fillRect(x, middle, thickness, -fraction * (middle - padding / 2));
    });
  }
}

export class Timeline extends ResizingCanvas {
  // Plots the value of each frame, with a vertical line between episodes.
  draw(frames, shown) {
    const ctx = this.clear();
    const values = frames.map((frame) => frame.value).filter((value) => value !== null);
    const [low, high] = [Math.min(...values), Math.max(...values)];
    const x = (i) => ((i + 0.5) / frames.length) * this.width;
    const y = (value) =>
      7 + (this.height - 14) * (high > low ? (high - value) / (high - low) : 0.5);
    ctx.fillStyle = colour("line");
    ctx.beginPath();
    frames.forEach((frame, i) => {
      const previous = frames[i - 1];
      const follows = previous?.step < frame.step;
      if (previous && !follows) ctx.fillRect(x(i - 0.5), 0, 1, this.height);
      if (frame.value === null) return;
      ctx[follows && previous.value !== null ? "lineTo" : "moveTo"](x(i), y(frame.value));
    });
    ctx.strokeStyle = colour("main");
    ctx.lineWidth = 1.5;
    ctx.stroke();
    ctx.fillStyle = colour("text");
    ctx.fillRect(x(shown) - 1, 0, 2, this.height);
  }
}
