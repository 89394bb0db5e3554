// The episodes that a run has recorded.

import { whole } from "./format.js";
import { byId, fill } from "./page.js";

const [select, video, advice] = ["select", "video", "p"].map((tag) =>
  byId("videos").querySelector(tag),
);

select.onchange = () => {
  advice.hidden = true;
  video.src = select.value;
};
video.onerror = () => (advice.hidden = false);

export function offerVideos(run, videos) {
  const newestFirst = Object.entries(videos).reverse();
  const choices = newestFirst.map(([name, step]) => [`runs/${run}/videos/${name}`, step]);
  const chosen = select.value;
  byId("videos").hidden = !choices.length;
  fill(select, choices, ([path, step]) => new Option(`At step ${whole(step)}`, path));
  if (choices.some(([path]) => path === chosen)) select.value = chosen;
  else if (choices.length) select.onchange();
}
