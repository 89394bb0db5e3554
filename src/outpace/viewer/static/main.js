// Ask how the runs stand, once a second, and hand that to each part of the page.

import { Charts } from "./charts.js";
import { tell, tellState } from "./facts.js";
import { Live } from "./live.js";
import { byId, dot, element, fill, hue, sleep, write } from "./page.js";
import { offerVideos } from "./videos.js";

const NO_FRAMES = {
  training: "Waiting for the env’s next steps…",
  ended: "To see this agent play: outpace eval RUN --video agent.mp4",
};

let statuses = [];
let chosen = 0;

async function refresh() {
  const seen = new URLSearchParams(statuses.map((status) => ["seen", status.revision]));
  try {
    const response = await fetch(`runs?${seen}`, { signal: AbortSignal.timeout(20000) });
    const answer = await response.json();
    // A server that was started again on this port may have other runs.
    if (statuses.some((status, at) => status.name !== answer[at]?.name)) location.reload();
    if (statuses.length && statuses.length !== answer.length) location.reload();
    statuses = answer.map((status, at) => ({
      ...status,
      series: status.series ?? statuses[at].series,
    }));
    return true;
  } catch {
    // `train --watch` takes its server with it, and that is no news once the run has ended.
    if (statuses[chosen]?.state !== "finished") tellState("lost");
    return false;
  }
}

function show() {
  const status = statuses[chosen];
  live.follow(chosen, status);
  tell(status);
  offerVideos(chosen, status.videos);
  arrangeStage();
  const names = statuses.length > 1 ? statuses.map(({ name }, at) => [name, at === chosen]) : [];
  fill(byId("runs"), names, ([name, isChosen], at) => {
    const onclick = () => {
      chosen = at;
      show();
      byId("runs").children[at].focus();
    };
    const properties = { onclick, title: name, ariaPressed: String(isChosen) };
    return element("button", properties, dot(hue(at)), element("span", {}, name));
  });
}

function arrangeStage() {
  const isTraining = statuses[chosen].state === "training";
  const isEmpty = !live.hasFrames && (isTraining || byId("videos").hidden);
  byId("live").hidden = !live.hasFrames;
  byId("no-frames").hidden = !isEmpty;
  write(byId("no-frames"), NO_FRAMES[isTraining ? "training" : "ended"]);
  document.querySelector("main").classList.toggle("no-stage", isEmpty && !isTraining);
}

while (!(await refresh())) await sleep(1);
chosen = Math.max(
  0,
  statuses.findIndex((status) => status.state === "training"),
);
const live = new Live(arrangeStage);
const charts = new Charts(statuses.length);
show();
await charts.open(statuses);
live.play(); // Only now, since building the charts would freeze it.
for (;;) {
  await sleep(1);
  if (!document.hidden && (await refresh())) {
    show();
    charts.update(statuses);
  } else if (!document.hidden) live.hold();
}
