// List and play the videos that `video_every` has recorded.

import { integer } from "./format.js";
import { byId, setChildren } from "./page.js";

const [select, video, advice] = ["select", "video", "p"].map((tag) =>
  byId("videos").querySelector(tag),
);

select.onchange = () => {
  advice.hidden = true;
  video.src = select.value;
};
video.onerror = () => (advice.hidden = false); // Every browser plays H.264, so the server is gone.

export function showVideos(run, videos) {
  const newestFirst = Object.entries(videos).reverse();
  const choices = newestFirst.map(([name, step]) => [`runs/${run}/videos/${name}`, step]);
  const selected = select.value;
  byId("videos").hidden = !choices.length;
  setChildren(select, choices, ([path, step]) => new Option(`At step ${integer(step)}`, path));
  if (choices.some(([path]) => path === selected)) select.value = selected;
  else if (choices.length) select.onchange();
}
