// One trajectory's recent frames: fetch them, and say which is due.

import { clock } from "./page.js";

const MAX_FRAMES = 600;
// Each frame shows this long after its step, so frames that arrive in batches play evenly.
const DELAY_SECONDS = 0.5;

export class Frames {
  list = [];
  agents = 1; // Agent slots in an env instance.
  #path;
  #cursor = "";
  #clockOffset = Infinity; // The least is the truest, since an answer can only be late.

  constructor(run, trajectory) {
    this.#path = `runs/${run}/frames/${trajectory}`;
  }

  async fetch() {
    const url = `${this.#path}?cursor=${this.#cursor}`;
    const response = await fetch(url, { method: "POST", signal: AbortSignal.timeout(20000) });
    if (response.status !== 200) return;
    const { cursor, now, agents, frames, ...shared } = await response.json();
    [this.#cursor, this.agents] = [cursor, agents];
    this.#clockOffset = Math.min(this.#clockOffset + 0.001, clock() - now);
    this.list.push(...frames.map((frame) => ({ ...frame, ...shared })));
    this.list.splice(0, this.list.length - MAX_FRAMES);
  }

  ageOf(frame) {
    return clock() - this.#clockOffset - frame.time;
  }

  // A slow browser skips frames, and does not fall behind.
  get due() {
    return this.list.findLast((frame) => this.ageOf(frame) >= DELAY_SECONDS);
  }
}

// The observation's images, and then the rendered frame. The caller closes them.
export function decode({ obs_images: images, rendered }) {
  const texts = [...images.map(([, base64]) => base64), ...(rendered ? [rendered] : [])];
  return Promise.all(texts.map((text) => createImageBitmap(toBlob(text))));
}

function toBlob(base64) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return new Blob([bytes]);
}
