// Follow one stream of the chosen run: fetch its frames, play them, and obey the controls.

import { Timeline } from "./drawing.js";
import { Feed } from "./feed.js";
import { duration, number } from "./format.js";
import { byId, clock, fill, onThemeChange, sleep, write } from "./page.js";
import { Player } from "./player.js";
import { Stage } from "./stage.js";

const ASKING_SECONDS = 0.2;

export class Live {
  #player = new Player();
  #stage = new Stage(() => (this.#shown = null));
  #timeline = new Timeline(byId("timeline"), () => (this.#shown = null));
  #onFirstFrame;
  #shown = null;
  #run = null;
  #session = null;
  #feed = null;
  #seats = 1; // Streams in a copy.
  #isTraining = false;
  #hasChosen = false; // The controls stay up, over a blank, until the new choice has one.

  constructor(onFirstFrame) {
    this.#onFirstFrame = onFirstFrame;
    this.#bind();
    this.#keepFetching();
  }

  play() {
    let before = clock();
    const tick = () => {
      requestAnimationFrame(tick);
      const now = clock();
      this.#tick(now - before);
      before = now;
    };
    tick();
  }

  get hasFrames() {
    return Boolean(this.#player.ready) || this.#hasChosen;
  }

  follow(run, status) {
    this.#isTraining = status.state === "training";
    if (run === this.#run && status.session === this.#session) return;
    [this.#run, this.#session, this.#hasChosen] = [run, status.session, false];
    offer(byId("copy"), "Copy", status.copies);
    byId("copy").value = byId("agent").value = 0;
    this.#stage.forget();
    this.#tuneIn();
  }

  // No more frames will come, so it stops at the last and does not replay.
  hold() {
    this.#isTraining = false;
  }

  #tuneIn() {
    const stream = Number(byId("copy").value) * this.#seats + Number(byId("agent").value);
    this.#feed = new Feed(this.#run, stream);
    this.#player.clear();
    this.#player.isPaused = false;
  }

  // Asking is what makes the run capture, so a hidden or paused page costs it nothing.
  async #keepFetching() {
    for (;;) {
      const feed = this.#feed;
      if (this.#isTraining && !document.hidden && this.#player.wantsFrames) {
        const answer = await feed.next().catch(() => null);
        if (answer && feed === this.#feed) {
          this.#seats = answer.agents;
          offer(byId("agent"), "Agent", answer.agents);
          this.#player.add(answer.frames);
        }
      }
      await sleep(ASKING_SECONDS);
    }
  }

  #tick(seconds) {
    const player = this.#player;
    player.advance(seconds, this.#isTraining);
    const frame = player.ready;
    if (frame && frame !== this.#shown) {
      if (byId("live").hidden) this.#onFirstFrame();
      this.#shown = frame;
      this.#stage.show(frame);
      this.#timeline.draw(player.frames, player.at);
      // For tests and benchmarks, which cannot otherwise tell when a canvas changes.
      const detail = { fps: frame.fps, isReplay: player.isReplaying, age: clock() - frame.takenAt };
      byId("live").dispatchEvent(new CustomEvent("frame", { detail }));
    }
    const isPaused = String(player.isPaused);
    if (byId("pause").ariaPressed !== isPaused) byId("pause").ariaPressed = isPaused;
    const waiting =
      this.#seats > 1 ? "No steps yet: its seat may be empty" : "Waiting for its steps…";
    write(byId("age"), frame ? this.#caption(frame) : waiting);
    byId("live").classList.toggle("waiting", !frame);
  }

  #caption(frame) {
    const { isPaused, isReplaying, fps } = this.#player;
    const rate = `${number(Number(fps.toPrecision(fps < 100 ? 2 : 3)))} frames/s`;
    const mode = isPaused ? "Paused" : isReplaying ? "Replay" : "Playing";
    const age = `${duration(clock() - frame.takenAt)} old`;
    if (!this.#isTraining && frame === this.#player.frames.at(-1)) return `The last frame · ${age}`;
    return [mode, ...(isPaused ? [] : [rate]), age].join(" · ");
  }

  #bind() {
    const player = this.#player;
    byId("pause").onclick = () => player.togglePause();
    byId("back").onclick = () => player.goTo(player.at - 1);
    byId("forward").onclick = () => player.goTo(player.at + 1);
    const buttons = { " ": "pause", ArrowLeft: "back", ArrowRight: "forward" };
    // A control keeps its own keys only if the keyboard led to it.
    let isTabbing = false;
    addEventListener("pointerdown", () => (isTabbing = false));
    addEventListener("keydown", (event) => {
      isTabbing ||= event.key === "Tab";
      const keepers = event.key === " " ? "button, select" : "select";
      const isOwn = event.target.matches("video") || (isTabbing && event.target.matches(keepers));
      const isPlain = !(event.altKey || event.ctrlKey || event.metaKey);
      if (!buttons[event.key] || isOwn || !isPlain || byId("live").hidden) return;
      event.preventDefault();
      if (!isTabbing) event.target.blur();
      byId(buttons[event.key]).click();
    });
    byId("speed").onchange = () => (player.speed = Number(byId("speed").value));
    byId("speed").onchange(); // A reload may keep the choice.
    byId("copy").onchange = byId("agent").onchange = () => {
      this.#hasChosen = true;
      this.#tuneIn();
    };
    byId("timeline").onpointerdown = byId("timeline").onpointermove = (event) => {
      const at = this.#timeline.frameAt(event.offsetX, player.frames.length);
      if (event.buttons === 1) player.goTo(at);
    };
    onThemeChange(() => (this.#shown = null));
  }
}

function offer(select, noun, count) {
  select.hidden = count < 2;
  fill(select, [...Array(count).keys()], (at) => new Option(`${noun} ${at}`, at));
}
