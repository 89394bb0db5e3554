// Decide which frame shows now. Frames come in bursts, and leave at the env's own rate.

const MOST_FRAMES = 600;
const DECODED_AHEAD = 8;
const SCREEN_FPS = 60; // Frames that come faster are not all decoded.
const CUSHION = 1; // Seconds of frames in hand, so that a late burst is not seen.
const MOST_IN_HAND = 6;
const LONGEST_REPLAY = 4;
const FEWEST_REPLAYED = 8;
const SLOWEST_REPLAYED = 5; // Frames a second. Anything slower looks still anyway.

export class Player {
  frames = [];
  at = -1; // The frame that should show.
  ready = null; // That frame, or while it is being decoded the last that was.
  isPaused = false;
  isReplaying = false;
  speed = 1;
  #newest = -1; // The furthest that `at` has been.
  #owed = 0; // Seconds since `at` was due.
  #waited = 0; // With frames in hand, but too few to go on.
  #decoded = new Set();

  get frame() {
    return this.frames[this.at];
  }

  // A loop that took less than a second would flicker.
  get fps() {
    return Math.min(this.frame.fps, this.isReplaying ? this.#newest + 1 : Infinity) * this.speed;
  }

  get wantsFrames() {
    return this.isPaused ? this.at >= this.frames.length - 1 : this.#inHand < MOST_IN_HAND;
  }

  add(frames) {
    this.frames.push(...frames);
    const excess = Math.min(this.frames.length - MOST_FRAMES, this.at);
    if (excess > 0) {
      this.frames.splice(0, excess);
      this.at -= excess;
      this.#newest -= excess;
    }
  }

  clear() {
    this.#keepDecoded([]);
    this.frames = [];
    this.ready = null;
    this.at = this.#newest = -1;
    this.isReplaying = false;
  }

  goTo(at) {
    if (!this.frames.length) return;
    this.isPaused = true;
    this.isReplaying = false;
    this.at = this.#newest = Math.max(0, Math.min(at, this.frames.length - 1));
  }

  togglePause() {
    if (this.isPaused) this.isPaused = false;
    else this.goTo(this.at);
  }

  // It goes by the clock, so a slow browser skips frames and does not fall behind.
  advance(seconds, areMoreComing) {
    this.#waited = this.#inHand ? this.#waited + seconds : 0;
    if (!this.frame && this.#hasEnough) this.at = this.#newest = 0;
    if (this.frame && !this.isPaused) {
      this.#owed += Math.min(seconds, 1);
      while (this.#owed >= 1 / this.#rate) {
        this.#owed -= 1 / this.#rate;
        this.#step(areMoreComing);
        if (this.frame.pictures) this.ready = this.frame;
      }
    }
    if (this.frame?.pictures) this.ready = this.frame;
    this.#keepDecoded(this.frame ? [this.ready ?? this.frame, ...this.#upcoming()] : []);
  }

  #step(areMoreComing) {
    const isWorthReplaying = this.#newest >= FEWEST_REPLAYED && this.frame.fps >= SLOWEST_REPLAYED;
    if (this.#inHand && (this.#hasEnough || !this.isReplaying)) {
      this.at = ++this.#newest;
      this.isReplaying = false;
    } else if (!areMoreComing || !isWorthReplaying) {
      [this.at, this.isReplaying] = [this.#newest, false];
    } else {
      this.at = this.at < this.#newest ? this.at + 1 : this.#replayStart;
      this.isReplaying = true;
    }
  }

  get #inHand() {
    const next = this.frames[this.#newest + 1];
    return next ? (this.frames.length - 1 - this.#newest) / (next.fps * this.speed) : 0;
  }

  get #hasEnough() {
    return this.#inHand >= CUSHION || this.#waited > CUSHION;
  }

  // A simulator in real time sends no more than is played, so the cushion is kept by pace alone.
  get #rate() {
    const isPaced = this.frame.is_real_time && !this.isReplaying;
    const haste = isPaced ? Math.min(0.15 * (this.#inHand / CUSHION - 1), 0.15) : 0;
    return this.fps * (1 + haste);
  }

  get #replayStart() {
    return Math.max(0, this.#newest - Math.ceil(LONGEST_REPLAY * this.frames[this.#newest].fps));
  }

  #upcoming() {
    if (this.isPaused) return this.frames.slice(Math.max(0, this.at - 2), this.at + 3);
    const stride = Math.ceil(this.fps / SCREEN_FPS);
    const from = (at) => {
      const near = this.frames.slice(at, at + stride * DECODED_AHEAD);
      return near.filter((_, ahead) => (at + ahead) % stride === 0);
    };
    const mayReplay = this.isReplaying || this.frames.length - this.at < stride * DECODED_AHEAD;
    const others = mayReplay ? [...from(this.#newest + 1), ...from(this.#replayStart)] : [];
    return [this.frame, ...from(this.at), ...others];
  }

  #keepDecoded(frames) {
    const wanted = new Set(frames);
    for (const frame of this.#decoded) if (!wanted.has(frame)) frame.release();
    for (const frame of wanted) frame.decode();
    this.#decoded = wanted;
  }
}
