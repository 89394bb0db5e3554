// The charts, which overlay the curves of all runs. BokehJS draws them.

import { byId, colour, element, onThemeChange } from "./page.js";

const CHARTS = [
  { title: "Return", x: "seconds", y: "mean_return" },
  { title: "Return", x: "steps", y: "mean_return" },
  { title: "Steps a second", x: "speed_seconds", y: "speed", startsAtZero: true, hasCeiling: true },
  { title: "Policy loss", x: "steps", y: "policy_loss" },
  { title: "Value loss", x: "steps", y: "value_loss" },
  { title: "Policy lag", x: "steps", y: "policy_lag", startsAtZero: true },
];
// Each unit's size and name, and the shortest run that uses it.
const UNITS = {
  steps: [
    [1, "steps", 0],
    [1e6, "millions of steps", 9e5],
  ],
  seconds: [
    [1, "seconds", 0],
    [60, "minutes", 180],
    [3600, "hours", 10800],
  ],
};

export class Charts {
  constructor(statuses) {
    Bokeh.set_log_level("error"); // Bokeh warns about each chart that has no values yet.
    const curves = Object.entries(Object.assign({}, ...statuses.map((status) => status.curves)));
    const own = curves.map(([y, name]) => ({
      title: y === "rating" ? name : `Return of ${name}`,
      x: "steps",
      y,
    }));
    this.charts = [...own, ...CHARTS].map((config) => new Chart(config, statuses.length));
    // Redraw one chart at a time, since all at once would delay a live frame.
    setInterval(() => {
      const i = this.charts.findIndex((chart) => chart.isStale);
      if (i < 0 || document.hidden) return;
      this.charts[i].draw();
      this.charts.push(...this.charts.splice(i, 1));
    }, 250);
  }

  async open(statuses) {
    this.update(statuses);
    for (const chart of this.charts) chart.draw();
    await Promise.all(this.charts.map((chart) => chart.open()));
    byId("charts").ariaBusy = "false";
  }

  update(statuses) {
    for (const chart of this.charts) chart.update(statuses);
  }
}

class Chart {
  isStale = false;
  #statuses = [];
  #note = element("span");
  #box = element("div", { className: "plot" });

  constructor(config, runs) {
    const { Plotting, ColumnDataSource, DataRange1d, HoverTool } = Bokeh;
    this.config = config;
    this.figure = Plotting.figure({
      sizing_mode: "stretch_both",
      tools: [],
      toolbar_location: null,
      background_fill_color: null,
      border_fill_color: null,
      outline_line_color: null,
      min_border_left: 46,
      min_border_right: 14,
      x_range: new DataRange1d({ start: 0, range_padding: 0.01 }),
      y_range: new DataRange1d({ range_padding: 0.12, ...(config.startsAtZero && { start: 0 }) }),
    });
    const line = (options) => {
      const source = new ColumnDataSource({ data: { x: [], y: [] } });
      return this.figure.line({ field: "x" }, { field: "y" }, { source, ...options });
    };
    const linePerRun = (options) => Array.from({ length: runs }, () => line(options));
    this.ceilings = config.hasCeiling ? linePerRun({ line_width: 1.25, line_dash: [5, 4] }) : [];
    this.curves = linePerRun({ line_width: 1.75, line_join: "round" });
    const tooltips = "@y{0,0.[000]} at @x{0,0.[0]}";
    this.figure.add_tools(new HoverTool({ tooltips, mode: "vline", renderers: this.curves }));
    this.#applyTheme();
    onThemeChange(() => this.#applyTheme());
    const title = element("h2", {}, `${config.title} `, this.#note);
    byId("charts").append(element("div", { className: "card" }, title, this.#box));
  }

  async open() {
    await Bokeh.Plotting.show(this.figure, this.#box);
  }

  update(statuses) {
    const differs = (status, i) => status.series !== this.#statuses[i]?.series;
    this.isStale ||= statuses.some(differs);
    this.#statuses = statuses;
  }

  draw() {
    this.isStale = false;
    const [unit, name] = this.#unit();
    const hasCeiling = this.config.hasCeiling && this.#statuses.some((status) => status.ceiling);
    const points = this.#statuses.map(({ series }) => {
      const ys = series[this.config.y] ?? [];
      const all = series[this.config.x].map((x, i) => [x / unit, ys[i] ?? null]);
      return all.filter(([, y]) => y !== null);
    });
    points.forEach((pairs, i) => {
      const [x, y] = [pairs.map((pair) => pair[0]), pairs.map((pair) => pair[1])];
      this.curves[i].data_source.data = { x, y };
      const ceiling = x.length && this.#statuses[i].ceiling;
      const level = ceiling ? { x: [0, x.at(-1)], y: [ceiling, ceiling] } : { x: [], y: [] };
      if (this.config.hasCeiling) this.ceilings[i].data_source.data = level;
    });
    const isEmpty = points.every((pairs) => !pairs.length);
    const note = `by ${name}${hasCeiling ? "; the ceiling is dashed" : ""}`;
    this.#note.textContent = isEmpty ? "has no values" : note;
    const largest = Math.max(...points.flat().map(([, y]) => Math.abs(y)));
    this.figure.left[0].formatter.format = largest < 1 ? "0.[000000]" : "0.[000]a";
  }

  #unit() {
    const column = this.config.x === "steps" ? "steps" : "seconds";
    const longest = Math.max(...this.#statuses.map(({ series }) => series[column].at(-1) ?? 0));
    return UNITS[column].findLast(([, , from]) => longest >= from);
  }

  #applyTheme() {
    for (const axis of [...this.figure.left, ...this.figure.below]) {
      axis.setv({
        axis_line_color: null,
        major_tick_line_color: null,
        minor_tick_line_color: null,
        major_label_standoff: 0,
        major_label_text_color: colour("muted"),
        major_label_text_font: "Inter, system-ui, sans-serif",
        major_label_text_font_size: "11px",
        formatter: new Bokeh.NumeralTickFormatter({ format: axis.formatter.format ?? "0.[00]a" }),
      });
      axis.ticker.desired_num_ticks = 4;
    }
    for (const grid of this.figure.center) {
      grid.grid_line_color = grid.dimension === 1 ? colour("line") : null;
    }
    for (const lines of [this.curves, this.ceilings]) {
      lines.forEach((line, i) => (line.glyph.line_color = colour(`hue-${i % 8}`)));
    }
  }
}
