// Show the selected run's status: its figures, its shares of time, its plan and its settings.

import { counted, duration, number, percent, compact, integer } from "./format.js";
import { byId, dot, element, setChildren, setText } from "./page.js";

const PHASE_HUES = { env: 2, reset: 5, inference: 1, learning: 0, other: 7 };

// What is between backticks is code.
const listItem = (line) =>
  element("li", {}, ...line.split("`").map((text, i) => element(i % 2 ? "code" : "span", {}, text)));

export function showStatus(status) {
  document.title = `${status.label}: ${status.name} · Outpace`;
  setText(byId("name"), status.name);
  const env = status.settings.env?.replace(/^.*[\\/](?=[^\\/]+\.py:\w+$)/, ""); // With no folder.
  setText(byId("subject"), [status.algo, env].filter(Boolean).join(" on "));
  byId("state").dataset.state = byId("reason").dataset.state = status.state;
  setText(byId("state"), status.label);
  setText(byId("reason"), status.reason);
  showFigures(status);
  byId("learning-card").hidden = !status.learning.length;
  setChildren(byId("learning"), status.learning, listItem);
  showShares(status);
  setChildren(byId("plan"), status.plan, listItem);
  showRestarts(status);
}

export function showSettings({ settings }, runs, differing) {
  const row = (tag) => (cells) => element("tr", {}, ...cells.map((x) => element(tag, {}, x)));
  const byRun = runs.map((run) => [run.name, ...differing.map((key) => run.settings[key] ?? "–")]);
  byId("differences").hidden = !differing.length;
  setChildren(byId("differences").querySelector("thead"), [["", ...differing]], row("th"));
  setChildren(byId("differences").querySelector("tbody"), byRun, row("td"));
  setChildren(byId("settings"), Object.entries(settings), ([key, value]) =>
    element("li", {}, element("span", {}, `${key} `), value),
  );
}

function showFigures({ now, budget, ceiling, returns, isLive, seconds_left: secondsLeft }) {
  const episodes = now.episodes ? `after ${counted(now.episodes, "episode")}` : "";
  const target = budget.until_return == null ? "" : `target ${number(budget.until_return)}`;
  const names = Object.keys(returns).join(" / ");
  const rate = now.steps_per_second;
  const texts = {
    return: [
      (names ? Object.values(returns) : [now.mean_return]).map(number).join(" / "),
      [target, names || episodes].filter(Boolean).join(", "),
    ],
    steps: [integer(now.steps), budget.steps ? `of ${integer(budget.steps)}` : ""],
    rate: [
      number(rate),
      ceiling && rate ? `${percent(rate / ceiling)} of the ceiling, ${compact(ceiling)}` : "",
    ],
    time: [
      duration(now.seconds),
      isLive && secondsLeft ? `${target ? "at most" : "about"} ${duration(secondsLeft)} left` : "",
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
    `var(--hue-${PHASE_HUES[phase]})`,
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
