// Fetch one trajectory's frames from the server, and decode their images just before they show.

import { clock } from "./page.js";

export class Feed {
  #path;
  #cursor = "";

  constructor(run, trajectory) {
    this.#path = `runs/${run}/frames/${trajectory}`;
  }

  // Returns the new frames, or null if the run is not training.
  async next() {
    const url = `${this.#path}?cursor=${encodeURIComponent(this.#cursor)}`;
    const response = await fetch(url, { method: "POST", signal: AbortSignal.timeout(20000) });
    if (response.status !== 200) return null;
    const { cursor, agents, bars, action_parts: actionParts, frames } = await response.json();
    this.#cursor = cursor;
    return { agents, frames: frames.map((fields) => new Frame({ ...fields, bars, actionParts })) };
  }
}

class Frame {
  // The observation's images and then the rendered frame, or null until all are decoded.
  bitmaps = null;
  #blobs;
  #decoding = null;

  constructor({ obs_images: images, rendered, age, ...fields }) {
    Object.assign(this, fields);
    this.capturedAt = clock() - age;
    this.imageNames = images.map(([name]) => name);
    this.hasRender = rendered !== null;
    this.#blobs = images.map(([, base64]) => toBlob(base64));
    if (this.hasRender) this.#blobs.push(toBlob(rendered));
  }

  decode() {
    if (this.#decoding) return;
    const decoding = Promise.all(this.#blobs.map((blob) => createImageBitmap(blob)));
    this.#decoding = decoding;
    decoding.then(
      (bitmaps) => {
        if (this.#decoding === decoding) this.bitmaps = bitmaps;
        else bitmaps.forEach((bitmap) => bitmap.close()); // Released in the meantime.
      },
      () => (this.#decoding = null),
    );
  }

  release() {
    this.bitmaps?.forEach((bitmap) => bitmap.close());
    this.bitmaps = this.#decoding = null;
  }
}

function toBlob(base64) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return new Blob([bytes]);
}
