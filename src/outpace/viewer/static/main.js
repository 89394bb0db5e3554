// Fetch the runs' status once a second, and pass it to each part of the page.

import { Charts } from "./charts.js";
import { Live } from "./live.js";
import { byId, dot, element, setChildren, hue, sleep, setText } from "./page.js";
import { showStatus, showState } from "./status.js";
import { showVideos } from "./videos.js";

const NO_FRAMES = {
  training: "Waiting for the env’s next steps…",
  ended: "To see this agent play: outpace eval RUN --video agent.mp4",
};

let statuses = [];
let selected = 0;

async function refresh() {
  const revisions = new URLSearchParams(statuses.map((status) => ["revision", status.revision]));
  try {
    const response = await fetch(`runs?${revisions}`, { signal: AbortSignal.timeout(20000) });
    const latest = await response.json();
    // A new server on this port may have other runs.
    if (statuses.some((status, i) => status.name !== latest[i]?.name)) location.reload();
    if (statuses.length && statuses.length !== latest.length) location.reload();
    statuses = latest.map((status, i) => ({
      ...status,
      series: status.series ?? statuses[i].series,
    }));
    return true;
  } catch {
    // The server of `train --watch` exits with the run, so a finished run is not an error.
    if (statuses[selected]?.state !== "finished") showState("lost");
    return false;
  }
}

function show() {
  const status = statuses[selected];
  live.follow(selected, status);
  showStatus(status);
  showVideos(selected, status.videos);
  layOutPlayer();
  const names = statuses.length > 1 ? statuses.map(({ name }, i) => [name, i === selected]) : [];
  setChildren(byId("runs"), names, ([name, isSelected], i) => {
    const onclick = () => {
      selected = i;
      show();
      byId("runs").children[i].focus();
    };
    const properties = { onclick, title: name, ariaPressed: String(isSelected) };
    return element("button", properties, dot(hue(i)), element("span", {}, name));
  });
}

function layOutPlayer() {
  const isTraining = statuses[selected].state === "training";
  const isEmpty = !live.hasFrames && (isTraining || byId("videos").hidden);
  byId("live").hidden = !live.hasFrames;
  byId("no-frames").hidden = !isEmpty;
  setText(byId("no-frames"), NO_FRAMES[isTraining ? "training" : "ended"]);
  document.querySelector("main").classList.toggle("no-player", isEmpty && !isTraining);
}

while (!(await refresh())) await sleep(1);
selected = Math.max(
  0,
  statuses.findIndex((status) => status.state === "training"),
);
const live = new Live(layOutPlayer);
const charts = new Charts(statuses);
show();
await charts.open(statuses);
live.play(); // Start last, since building the charts would freeze playback.
for (;;) {
  await sleep(1);
  if (!document.hidden && (await refresh())) {
    show();
    charts.update(statuses);
  } else if (!document.hidden) live.stop();
}
