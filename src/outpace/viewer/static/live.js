// Follow one trajectory of the selected run: fetch its frames, play them, and handle the controls.

import { Timeline } from "./canvases.js";
import { Feed } from "./feed.js";
import { duration, number } from "./format.js";
import { FrameView } from "./frame_view.js";
import { byId, clock, onThemeChange, setChildren, setText, sleep } from "./page.js";
import { Player } from "./player.js";

const POLL_SECONDS = 0.2;

export class Live {
  #player = new Player();
  #view = new FrameView(() => (this.#shown = null));
  #timeline = new Timeline(byId("timeline"), () => (this.#shown = null));
  #onFirstFrame;
  #shown = null;
  #run = null;
  #session = null;
  #feed = null;
  #agents = 1; // Agent slots in an env instance.
  #isTraining = false;
  #hasSwitched = false; // Keeps the controls visible until a new choice has frames.

  constructor(onFirstFrame) {
    this.#onFirstFrame = onFirstFrame;
    this.#bindControls();
    this.#keepFetching();
  }

  play() {
    let previous = clock();
    const tick = () => {
      requestAnimationFrame(tick);
      const now = clock();
      this.#tick(now - previous);
      previous = now;
    };
    tick();
  }

  get hasFrames() {
    return Boolean(this.#player.ready) || this.#hasSwitched;
  }

  follow(run, status) {
    this.#isTraining = status.state === "training";
    if (run === this.#run && status.session === this.#session) return;
    [this.#run, this.#session, this.#hasSwitched] = [run, status.session, false];
    setOptions(byId("instance"), "Env", status.instances);
    byId("instance").value = byId("agent").value = 0;
    this.#view.resetScales();
    this.#openFeed();
  }

  // The server is gone, so stop at the last frame and do not replay.
  stop() {
    this.#isTraining = false;
  }

  #openFeed() {
    const trajectory = Number(byId("instance").value) * this.#agents + Number(byId("agent").value);
    this.#feed = new Feed(this.#run, trajectory);
    this.#player.clear();
    this.#player.isPaused = false;
  }

  // The run captures frames only while they are fetched, so a hidden or paused page is free.
  async #keepFetching() {
    for (;;) {
      const feed = this.#feed;
      if (this.#isTraining && !document.hidden && this.#player.wantsFrames) {
        const response = await feed.next().catch(() => null);
        if (response && feed === this.#feed) {
          this.#agents = response.agents;
          setOptions(byId("agent"), "Agent", response.agents);
          this.#player.add(response.frames);
        }
      }
      await sleep(POLL_SECONDS);
    }
  }

  #tick(seconds) {
    const player = this.#player;
    player.advance(seconds, this.#isTraining);
    const frame = player.ready;
    if (frame && frame !== this.#shown) {
      if (byId("live").hidden) this.#onFirstFrame();
      this.#shown = frame;
      this.#view.show(frame);
      this.#timeline.draw(player.frames, player.index);
      // For tests and benchmarks, which cannot otherwise tell when a canvas changes.
      const detail = {
        fps: frame.fps,
        isReplay: player.isReplaying,
        age: clock() - frame.capturedAt,
      };
      byId("live").dispatchEvent(new CustomEvent("frame", { detail }));
    }
    const isPaused = String(player.isPaused);
    if (byId("pause").ariaPressed !== isPaused) byId("pause").ariaPressed = isPaused;
    const waiting =
      this.#agents > 1 ? "No steps yet: this agent slot may be empty" : "Waiting for steps…";
    setText(byId("age"), frame ? this.#caption(frame) : waiting);
    byId("live").classList.toggle("waiting", !frame);
    byId("live").classList.toggle("decoding", frame !== player.frame); // Tests wait on this.
  }

  #caption(frame) {
    const { isPaused, isReplaying, fps } = this.#player;
    const rate = `${number(Number(fps.toPrecision(fps < 100 ? 2 : 3)))} frames/s`;
    const mode = isPaused ? "Paused" : isReplaying ? "Replay" : "Playing";
    const age = `${duration(clock() - frame.capturedAt)} old`;
    if (!this.#isTraining && frame === this.#player.frames.at(-1)) return `The last frame · ${age}`;
    return [mode, ...(isPaused ? [] : [rate]), age].join(" · ");
  }

  #bindControls() {
    const player = this.#player;
    byId("pause").onclick = () => player.togglePause();
    byId("back").onclick = () => player.goTo(player.index - 1);
    byId("forward").onclick = () => player.goTo(player.index + 1);
    const buttons = { " ": "pause", ArrowLeft: "back", ArrowRight: "forward" };
    // A focused control handles these keys itself only if the user tabbed to it.
    let isTabbing = false;
    addEventListener("pointerdown", () => (isTabbing = false));
    addEventListener("keydown", (event) => {
      isTabbing ||= event.key === "Tab";
      const controls = event.key === " " ? "button, select" : "select";
      const isForControl =
        event.target.matches("video") || (isTabbing && event.target.matches(controls));
      const isUnmodified = !(event.altKey || event.ctrlKey || event.metaKey);
      if (!buttons[event.key] || isForControl || !isUnmodified || byId("live").hidden) return;
      event.preventDefault();
      if (!isTabbing) event.target.blur();
      byId(buttons[event.key]).click();
    });
    byId("speed").onchange = () => (player.speed = Number(byId("speed").value));
    byId("speed").onchange(); // The browser may keep the selection across a reload.
    byId("instance").onchange = byId("agent").onchange = () => {
      this.#hasSwitched = true;
      this.#openFeed();
    };
    byId("timeline").onpointerdown = byId("timeline").onpointermove = (event) => {
      const i = this.#timeline.frameAt(event.offsetX, player.frames.length);
      if (event.buttons === 1) player.goTo(i);
    };
    onThemeChange(() => (this.#shown = null));
  }
}

function setOptions(select, label, count) {
  select.hidden = count < 2;
  setChildren(select, [...Array(count).keys()], (i) => new Option(`${label} ${i}`, i));
}
