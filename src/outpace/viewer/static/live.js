// Follow one trajectory of the selected run: show its frames, and handle the controls.

import { Timeline } from "./canvases.js";
import { duration } from "./format.js";
import { FrameView } from "./frame_view.js";
import { Frames, decode } from "./frames.js";
import { byId, clock, onThemeChange, setChildren, setText, sleep } from "./page.js";

const POLL_SECONDS = 0.12;
const TIMELINE_SECONDS = 0.2; // Between its drawings, which cost more than a frame's.
const KEYS = { " ": "pause", ArrowLeft: "back", ArrowRight: "forward" };

export class Live {
  hasFrames = false;
  #redraw = () => (this.#shown = null);
  #view = new FrameView(this.#redraw);
  #timeline = new Timeline(byId("timeline"), this.#redraw);
  #timelineAt = 0;
  #onFirstFrame;
  #frames = null;
  #shown = null;
  #held = null; // The frame at which the user has paused.
  #run = null;
  #status = {};

  constructor(onFirstFrame) {
    this.#onFirstFrame = onFirstFrame;
    this.#bindControls();
    this.#keepFetching();
  }

  async play() {
    for (;;) {
      await new Promise(requestAnimationFrame);
      await this.#showDueFrame();
    }
  }

  follow(run, status) {
    const isNew = run !== this.#run || status.session !== this.#status.session;
    [this.#run, this.#status] = [run, status];
    setOptions(byId("instance"), "Env", status.has_extra_instance ? 1 : status.instances);
    byId("instance").disabled = byId("agent").disabled = !status.isLive;
    if (!isNew) return;
    byId("instance").value = byId("agent").value = 0;
    this.hasFrames = false;
    this.#view.resetScales();
    this.#open();
  }

  #open() {
    const agents = this.#frames?.agents ?? 1;
    const trajectory = Number(byId("instance").value) * agents + Number(byId("agent").value);
    this.#frames = Object.assign(new Frames(this.#run, trajectory), { agents });
    this.#hold(null);
  }

  // The run captures frames only while they are fetched, so a hidden or paused page is free.
  async #keepFetching() {
    for (;;) {
      if (this.#status.isLive && !document.hidden && !this.#held) {
        await this.#frames.fetch().catch(() => null);
        setOptions(byId("agent"), "Agent", this.#frames.agents);
      }
      await sleep(POLL_SECONDS);
    }
  }

  async #showDueFrame() {
    const frames = this.#frames;
    const frame = this.#held ?? frames.due;
    if (frame && frame !== this.#shown) {
      const bitmaps = await decode(frame);
      if (frames === this.#frames) this.#show(frame, bitmaps);
      for (const bitmap of bitmaps) bitmap.close();
    }
    const waiting = frames.agents > 1 ? "This agent slot may be empty" : "Waiting for steps…";
    setText(byId("age"), frame ? this.#caption(frames.ageOf(frame)) : waiting);
    byId("live").classList.toggle("waiting", !frame);
  }

  #show(frame, bitmaps) {
    if (!this.hasFrames) {
      this.hasFrames = true;
      this.#onFirstFrame();
    }
    const isRedrawn = !this.#shown;
    this.#shown = frame;
    this.#view.show(frame, bitmaps);
    if (this.#held || isRedrawn || clock() > this.#timelineAt + TIMELINE_SECONDS) {
      this.#timelineAt = clock();
      this.#timeline.draw(this.#frames.list, this.#frames.list.indexOf(frame));
    }
    // For tests and benchmarks, which cannot otherwise tell when a canvas changes.
    const detail = { time: frame.time, age: this.#frames.ageOf(frame) };
    byId("live").dispatchEvent(new CustomEvent("frame", { detail }));
  }

  #caption(age) {
    if (this.#held) return "Paused";
    if (!this.#status.isLive) return "The last frame";
    if (age > 2) return `The newest frame is ${duration(age)} old`;
    return this.#status.has_extra_instance ? "The newest policy, in real time" : "Training, live";
  }

  #hold(frame) {
    this.#held = frame;
    byId("pause").ariaPressed = String(Boolean(frame));
  }

  #goTo(index) {
    const list = this.#frames.list;
    if (list.length) this.#hold(list[Math.max(0, Math.min(index, list.length - 1))]);
  }

  #bindControls() {
    const index = () => this.#frames.list.indexOf(this.#held ?? this.#frames.due);
    byId("pause").onclick = () => (this.#held ? this.#hold(null) : this.#goTo(index()));
    byId("back").onclick = () => this.#goTo(index() - 1);
    byId("forward").onclick = () => this.#goTo(index() + 1);
    // A focused control handles these keys itself only if the user tabbed to it.
    let isTabbing = false;
    addEventListener("pointerdown", () => (isTabbing = false));
    addEventListener("keydown", (event) => {
      isTabbing ||= event.key === "Tab";
      const controls = event.key === " " ? "button, select, input, summary" : "select";
      const isForControl =
        event.target.matches("video") || (isTabbing && event.target.matches(controls));
      const isUnmodified = !(event.altKey || event.ctrlKey || event.metaKey);
      if (!KEYS[event.key] || isForControl || !isUnmodified || byId("live").hidden) return;
      event.preventDefault();
      if (!isTabbing) event.target.blur();
      byId(KEYS[event.key]).click();
    });
    byId("instance").onchange = byId("agent").onchange = () => this.#open();
    byId("timeline").onpointerdown = byId("timeline").onpointermove = (event) => {
      const share = event.offsetX / this.#timeline.width;
      if (event.buttons === 1) this.#goTo(Math.floor(share * this.#frames.list.length));
    };
    onThemeChange(this.#redraw);
  }
}

function setOptions(select, label, count) {
  select.hidden = count < 2;
  setChildren(select, [...Array(count).keys()], (i) => new Option(`${label} ${i}`, i));
}
