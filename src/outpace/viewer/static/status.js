// Show the selected run's status: its figures, its shares of time, its plan and its restarts.

import { counted, duration, number, percent, compact, integer } from "./format.js";
import { byId, dot, element, setChildren, hue, setText } from "./page.js";

const PHASE_HUES = { env: 2, reset: 5, inference: 1, learning: 0, other: 7 };
const STATES = {
  training: "Training",
  finished: "Finished",
  stopped: "Not running",
  lost: "No server",
};
const UNFINISHED = { signal: "Interrupted", error: "Failed", pruned: "Pruned" };

export function showStatus(status) {
  document.title = `${status.name} · Outpace`;
  setText(byId("name"), status.name);
  const env = status.env.replace(/^.*[\\/](?=[^\\/]+\.py:\w+$)/, ""); // Drop the file's folder.
  setText(byId("subject"), [status.algo, env].filter(Boolean).join(" on "));
  byId("subject").title = status.env;
  showState(status.state, status.stopped_by);
  showFigures(status);
  byId("learning-card").hidden = !status.learning;
  setChildren(byId("learning"), status.learning?.lines ?? [], (line) => element("li", {}, line));
  showShares(status);
  setChildren(byId("plan"), status.plan, (line) => element("li", {}, line));
  showRestarts(status);
}

export function showState(state, stoppedBy) {
  const unfinished = state === "finished" && UNFINISHED[stoppedBy];
  byId("state").dataset.state = unfinished ? "stopped" : state;
  setText(byId("state"), unfinished || STATES[state]);
}

function showFigures({ now, budget, ceiling, state, curves }) {
  const own = Object.entries(curves).filter(([column]) => column in now);
  const episodes = now.episodes ? `after ${counted(now.episodes, "episode")}` : "";
  const rate = now.steps_per_second;
  const secondsLeft =
    state === "training" && budget.steps && rate ? (budget.steps - now.steps) / rate : 0;
  const texts = {
    return: own.length
      ? [own.map(([column]) => number(now[column])).join(" / "), own.map(([, n]) => n).join(" / ")]
      : [number(now.mean_return), episodes],
    steps: [integer(now.steps), budget.steps ? `of ${integer(budget.steps)}` : ""],
    rate: [
      number(rate),
      ceiling && rate ? `${percent(rate / ceiling)} of the ceiling, ${compact(ceiling)}` : "",
    ],
    time: [
      duration(now.seconds),
      secondsLeft > 0 && !budget.time ? `about ${duration(secondsLeft)} left` : "",
    ],
  };
  for (const [id, [figure, note]] of Object.entries(texts)) {
    setText(byId(id), figure);
    setText(byId(`${id}-note`), note);
  }
}

function showShares({ shares, bottleneck }) {
  const visible = shares.filter(([, , share]) => share >= 0.005);
  const rounded = visible.map(([phase, label, share]) => [
    hue(PHASE_HUES[phase]),
    label,
    percent(share),
  ]);
  setChildren(byId("shares"), rounded, ([colour, , share]) => {
    const part = element("span");
    Object.assign(part.style, { background: colour, flex: `1 1 ${share}` });
    return part;
  });
  setChildren(byId("phases"), rounded, ([colour, label, share]) =>
    element("li", {}, dot(colour), element("b", {}, share), label),
  );
  setText(byId("bottleneck"), bottleneck || "This appears after the first update.");
}

function showRestarts({ now, faults }) {
  const count = Math.max(now.restarts ?? 0, faults.length);
  setText(byId("restarts"), count ? integer(count) : "none");
  setChildren(byId("faults"), faults, ({ time, steps, cause }) => {
    const when = new Date(1000 * time).toLocaleString([], {
      dateStyle: "medium",
      timeStyle: "medium",
    });
    const heading = element("b", {}, `Step ${integer(steps)}, ${when}`);
    return element("li", {}, heading, element("span", {}, String(cause)));
  });
}
