// Decide which frame to show now. Frames arrive in bursts, and play at the env's own rate.
// When there are no new frames, the player replays the most recent ones.

const MAX_FRAMES = 600;
const DECODE_AHEAD = 8; // Frames.
const SCREEN_FPS = 60; // Above this rate, some frames are not decoded.
const MIN_BUFFER_SECONDS = 1; // Start with this much unplayed, to hide a late burst.
const MAX_BUFFER_SECONDS = 6;
const REPLAY_SECONDS = 4;
const MIN_REPLAY_FRAMES = 8;
const MIN_REPLAY_FPS = 5; // Anything slower looks like a still image anyway.

export class Player {
  frames = [];
  index = -1; // Of the frame that should show.
  ready = null; // That frame, or the previous one while that frame is being decoded.
  isPaused = false;
  isReplaying = false;
  speed = 1;
  #newest = -1; // The index of the newest frame that has been played.
  #elapsed = 0; // Seconds since the current frame was due.
  #bufferingSeconds = 0; // How long there have been unplayed frames.
  #decoded = new Set();

  get frame() {
    return this.frames[this.index];
  }

  // A replay is slowed to last at least a second, since a shorter loop would flicker.
  get fps() {
    return Math.min(this.frame.fps, this.isReplaying ? this.#newest + 1 : Infinity) * this.speed;
  }

  get wantsFrames() {
    if (this.isPaused) return this.index >= this.frames.length - 1;
    return this.#bufferedSeconds < MAX_BUFFER_SECONDS;
  }

  add(frames) {
    this.frames.push(...frames);
    const excess = Math.min(this.frames.length - MAX_FRAMES, this.index);
    if (excess > 0) {
      this.frames.splice(0, excess);
      this.index -= excess;
      this.#newest -= excess;
    }
  }

  clear() {
    this.#keepDecoded([]);
    this.frames = [];
    this.ready = null;
    this.index = this.#newest = -1;
    this.isReplaying = false;
  }

  goTo(index) {
    if (!this.frames.length) return;
    this.isPaused = true;
    this.isReplaying = false;
    this.index = this.#newest = Math.max(0, Math.min(index, this.frames.length - 1));
  }

  togglePause() {
    if (this.isPaused) this.isPaused = false;
    else this.goTo(this.index);
  }

  // Playback follows the clock, so a slow browser skips frames and does not fall behind.
  advance(seconds, isTraining) {
    this.#bufferingSeconds = this.#bufferedSeconds ? this.#bufferingSeconds + seconds : 0;
    if (!this.frame && this.#hasEnoughBuffered) this.index = this.#newest = 0;
    if (this.frame && !this.isPaused) {
      this.#elapsed += Math.min(seconds, 1);
      while (this.#elapsed >= 1 / this.#adjustedFps) {
        this.#elapsed -= 1 / this.#adjustedFps;
        this.#step(isTraining);
        if (this.frame.bitmaps) this.ready = this.frame;
      }
    }
    if (this.frame?.bitmaps) this.ready = this.frame;
    this.#keepDecoded(this.frame ? [this.ready ?? this.frame, ...this.#upcoming()] : []);
  }

  #step(isTraining) {
    const canReplay = this.#newest >= MIN_REPLAY_FRAMES && this.frame.fps >= MIN_REPLAY_FPS;
    if (this.#bufferedSeconds && (this.#hasEnoughBuffered || !this.isReplaying)) {
      this.index = ++this.#newest;
      this.isReplaying = false;
    } else if (isTraining && canReplay) {
      this.index = this.index < this.#newest ? this.index + 1 : this.#replayStart;
      this.isReplaying = true;
    } else {
      this.index = this.#newest;
      this.isReplaying = false;
    }
  }

  get #bufferedSeconds() {
    const next = this.frames[this.#newest + 1];
    return next ? (this.frames.length - 1 - this.#newest) / (next.fps * this.speed) : 0;
  }

  get #hasEnoughBuffered() {
    return (
      this.#bufferedSeconds >= MIN_BUFFER_SECONDS || this.#bufferingSeconds > MIN_BUFFER_SECONDS
    );
  }

  // A real-time simulator sends frames only as fast as they play. To keep the buffer at its
  // size, play up to 15% slower or faster.
  get #adjustedFps() {
    if (!this.frame.is_real_time || this.isReplaying) return this.fps;
    const surplus = this.#bufferedSeconds / MIN_BUFFER_SECONDS - 1;
    return this.fps * (1 + 0.15 * Math.min(surplus, 1));
  }

  get #replayStart() {
    return Math.max(0, this.#newest - Math.ceil(REPLAY_SECONDS * this.frames[this.#newest].fps));
  }

  // The frames that may show soon, and so should be decoded.
  #upcoming() {
    if (this.isPaused) return this.frames.slice(Math.max(0, this.index - 2), this.index + 3);
    const stride = Math.ceil(this.fps / SCREEN_FPS);
    const from = (start) => {
      const near = this.frames.slice(start, start + stride * DECODE_AHEAD);
      return near.filter((_, offset) => (start + offset) % stride === 0);
    };
    const mayReplay = this.isReplaying || this.frames.length - this.index < stride * DECODE_AHEAD;
    const others = mayReplay ? [...from(this.#newest + 1), ...from(this.#replayStart)] : [];
    return [this.frame, ...from(this.index), ...others];
  }

  #keepDecoded(frames) {
    const wanted = new Set(frames);
    for (const frame of this.#decoded) if (!wanted.has(frame)) frame.release();
    for (const frame of wanted) frame.decode();
    this.#decoded = wanted;
  }
}
