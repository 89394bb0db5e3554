// Ask the server for one stream's frames, and decode their pictures when they are about to show.

import { clock } from "./page.js";

export class Feed {
  #path;
  #cursor = "";

  constructor(run, stream) {
    this.#path = `runs/${run}/frames/${stream}`;
  }

  // Null if the run is not training.
  async next() {
    const url = `${this.#path}?after=${encodeURIComponent(this.#cursor)}`;
    const response = await fetch(url, { method: "POST", signal: AbortSignal.timeout(20000) });
    if (response.status !== 200) return null;
    const data = await response.arrayBuffer();
    let at = 4 + new DataView(data).getUint32(0, true);
    const answer = JSON.parse(new TextDecoder().decode(new Uint8Array(data, 4, at - 4)));
    const picture = (bytes) => new Blob([new Uint8Array(data, (at += bytes) - bytes, bytes)]);
    this.#cursor = answer.cursor;
    answer.frames = answer.frames.map((facts) => new Frame(facts, answer, picture));
    return answer;
  }
}

class Frame {
  // The agent's views and then the scene. They are ready together or not at all.
  pictures = null;
  #blobs;
  #decoding = null;

  constructor(facts, { bars, action_parts: parts }, picture) {
    Object.assign(this, facts, { bars, parts, takenAt: clock() - facts.age });
    this.#blobs = facts.views.map(([, bytes]) => picture(bytes));
    if (facts.scene !== null) this.#blobs.push(picture(facts.scene));
  }

  decode() {
    if (this.#decoding) return;
    const decoding = Promise.all(this.#blobs.map((blob) => createImageBitmap(blob)));
    this.#decoding = decoding;
    decoding.then(
      (pictures) => {
        if (this.#decoding === decoding) this.pictures = pictures;
        else pictures.forEach((picture) => picture.close());
      },
      () => (this.#decoding = null),
    );
  }

  release() {
    this.pictures?.forEach((picture) => picture.close());
    this.pictures = this.#decoding = null;
  }
}
