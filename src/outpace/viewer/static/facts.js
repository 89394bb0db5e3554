// What the page says of the chosen run: its figures, its time, its plan and its restarts.

import { counted, duration, number, percent, short, whole } from "./format.js";
import { byId, dot, element, fill, hue, write } from "./page.js";

const PHASE_HUES = { env: 2, reset: 5, inference: 1, learning: 0, other: 7 };
const STATES = {
  training: "Training",
  finished: "Finished",
  stopped: "Not running",
  lost: "No server",
};
const UNFINISHED = { signal: "Interrupted", error: "Failed", pruned: "Pruned" };

export function tell(status) {
  document.title = `${status.name} · Outpace`;
  write(byId("name"), status.name);
  const env = status.env.replace(/^.*[\\/](?=[^\\/]+\.py:\w+$)/, ""); // Without its file's folder.
  write(byId("subject"), [status.algo, env].filter(Boolean).join(" on "));
  byId("subject").title = status.env;
  tellState(status.state, status.stopped_by);
  figures(status);
  shares(status);
  fill(byId("plan"), status.plan, (line) => element("li", {}, line));
  restarts(status);
}

export function tellState(state, stoppedBy) {
  const unfinished = state === "finished" && UNFINISHED[stoppedBy];
  byId("state").dataset.state = unfinished ? "stopped" : state;
  write(byId("state"), unfinished || STATES[state]);
}

function figures({ now, budget, ceiling, state }) {
  const rate = now.steps_per_second;
  const left = state === "training" && budget.steps && rate ? (budget.steps - now.steps) / rate : 0;
  const texts = {
    return: [
      number(now.mean_return),
      now.episodes ? `after ${counted(now.episodes, "episode")}` : "",
    ],
    steps: [whole(now.steps), budget.steps ? `of ${whole(budget.steps)}` : ""],
    rate: [
      number(rate),
      ceiling && rate ? `${percent(rate / ceiling)} of the ceiling, ${short(ceiling)}` : "",
    ],
    time: [duration(now.seconds), left > 0 && !budget.time ? `about ${duration(left)} left` : ""],
  };
  for (const [id, [figure, note]] of Object.entries(texts)) {
    write(byId(id), figure);
    write(byId(`${id}-note`), note);
  }
}

function shares({ shares, bottleneck }) {
  const seen = shares.filter(([, , share]) => share >= 0.005);
  const rounded = seen.map(([phase, doing, share]) => [
    hue(PHASE_HUES[phase]),
    doing,
    percent(share),
  ]);
  fill(byId("shares"), rounded, ([colour, , share]) => {
    const part = element("span");
    Object.assign(part.style, { background: colour, flex: `1 1 ${share}` });
    return part;
  });
  fill(byId("phases"), rounded, ([colour, doing, share]) =>
    element("li", {}, dot(colour), element("b", {}, share), doing),
  );
  write(byId("bottleneck"), bottleneck || "That is known after the first update.");
}

function restarts({ now, faults }) {
  const count = Math.max(now.restarts ?? 0, faults.length);
  write(byId("restarts"), count ? whole(count) : "none");
  fill(byId("faults"), faults, ({ time, steps, cause }) => {
    const when = new Date(1000 * time).toLocaleString([], {
      dateStyle: "medium",
      timeStyle: "medium",
    });
    const heading = element("b", {}, `Step ${whole(steps)}, ${when}`);
    return element("li", {}, heading, element("span", {}, String(cause)));
  });
}
