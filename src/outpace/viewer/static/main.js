// Fetch the runs' status once a second, and pass it to each part of the page.

import { Charts } from "./charts.js";
import { Live } from "./live.js";
import { byId, dot, element, groupColour, setChildren, sleep, setText } from "./page.js";
import { showSettings, showStatus } from "./status.js";
import { showVideos } from "./videos.js";

let data = { runs: [], groups: [] };
let selectedPath = null;
let hasChosen = false; // Until the user does, the page follows a run that is training.
let hasServer = true;
let hasLastAnswer = false;

// Returns whether the server gave the runs' status.
async function refresh(path, signal) {
  const revisions = new URLSearchParams(data.groups.map((group) => ["revision", group.revision]));
  const known = data.groups;
  let latest;
  try {
    latest = await (await fetch(`${path}?${revisions}`, { signal })).json();
  } catch {
    return false;
  }
  if (hasLastAnswer) return false; // A slower, earlier answer must not replace the last.
  const outline = ({ groups, charts }) => JSON.stringify([groups.map(({ name }) => name), charts]);
  if (known.length && outline(latest) !== outline(data)) location.reload(); // It is a new server.
  latest.groups.forEach((group, i) => (group.curves ??= known[i].curves));
  data = latest;
  return true;
}

const poll = () => refresh("runs", AbortSignal.timeout(20000));

function selectedStatus() {
  const lives = ({ state }) => ["training", "waiting"].includes(state);
  let status = data.runs.find(({ path }) => path === selectedPath) ?? data.runs[0];
  if (!hasChosen && !lives(status)) status = data.runs.find(lives) ?? status;
  selectedPath = status.path;
  const isLive = lives(status);
  if (hasServer) return { ...status, isLive };
  const folder = data.runs.length > 1 ? status.path.replace(/[\\/]seed-\d+$/, "") : status.path;
  const again = `This page’s server has ended. For a new one: outpace watch ${folder}`;
  if (isLive) return { ...status, state: "stopped", label: "No server", reason: again };
  return { ...status, reason: `${status.reason} ${again}` };
}

function show() {
  const status = selectedStatus();
  const index = data.runs.findIndex(({ path }) => path === status.path);
  live.follow(index, status);
  showStatus(status);
  showSettings(status, data.runs, data.differing);
  showVideos(index, status.videos);
  layOutPlayer();
  const chips = data.groups.flatMap((group, i) =>
    group.runs.map((run) => [data.runs[run].name, data.runs[run].path, i, run === index]),
  );
  setChildren(byId("runs"), chips.length > 1 ? chips : [], ([name, path, group, isSelected], i) => {
    const onclick = () => {
      [selectedPath, hasChosen] = [path, true];
      show();
      byId("runs").children[i].focus();
    };
    const properties = { onclick, ariaPressed: String(isSelected) };
    return element("button", properties, dot(groupColour(group)), name);
  });
  charts.update(data);
}

function layOutPlayer() {
  const { isLive, path } = selectedStatus();
  const isEmpty = !live.hasFrames && (isLive || byId("videos").hidden);
  const advice = `To see this agent play: outpace eval ${path} --video agent.mp4`;
  byId("live").hidden = !live.hasFrames;
  byId("no-frames").hidden = !isEmpty;
  setText(byId("no-frames"), isLive ? "Waiting for the env’s next steps…" : advice);
  document.querySelector("main").classList.toggle("no-player", isEmpty && !isLive);
}

while (!(await poll())) await sleep(1);
const live = new Live(layOutPlayer);
const charts = new Charts(data);
// The server of `train --watch` answers this as it ends, which even a hidden tab receives.
refresh("last").then((isAnswered) => {
  if (!isAnswered) return;
  [hasLastAnswer, hasServer] = [true, false];
  show();
});
show();
await charts.open();
live.play(); // Start last, since building the charts would freeze playback.
while (!hasLastAnswer) {
  await sleep(1);
  if (document.hidden) continue;
  hasServer = await poll();
  show();
}
