// The charts, with a curve for each run, or a band for each group of seeds. BokehJS draws them.

import { byId, colour, dot, element, groupColour, onThemeChange } from "./page.js";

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
  constructor(data) {
    Bokeh.set_log_level("error"); // Bokeh warns about each chart that has no values yet.
    this.charts = data.charts.map((chart, i) => new Chart(chart, i, data));
    const switches = data.groups.map(({ name, runs }, i) => {
      const onchange = ({ target }) => this.charts.forEach((each) => each.show(i, target.checked));
      const box = element("input", { type: "checkbox", checked: true, onchange });
      const seeds = runs.length > 1 ? " (median and interval of its seeds)" : "";
      return element("label", {}, box, dot(groupColour(i)), name + seeds);
    });
    if (data.runs.length > 1) byId("legend").prepend(...switches);
    // Redraw one chart at a time, since all at once would delay a live frame.
    setInterval(() => {
      const i = this.charts.findIndex((chart) => chart.isStale);
      if (i < 0 || document.hidden) return;
      this.charts[i].draw();
      this.charts.push(...this.charts.splice(i, 1));
    }, 300);
  }

  async open() {
    await Promise.all(this.charts.map((chart) => chart.draw()));
    byId("charts").ariaBusy = "false";
  }

  update(data) {
    for (const chart of this.charts) chart.update(data);
  }
}

class Chart {
  isStale = false;
  #note = element("span");
  #box = element("div", { className: "plot" });
  #card;
  #data;

  constructor([title, x, y], index, data) {
    const { Plotting, ColumnDataSource, DataRange1d, HoverTool, BoxZoomTool } = Bokeh;
    Object.assign(this, { x, index, isSpeed: y === "speed" });
    this.#data = data;
    const start = this.isSpeed || y.endsWith("policy_lag") ? { start: 0 } : {};
    const figure = (this.figure = Plotting.figure({
      sizing_mode: "stretch_both",
      tools: [new BoxZoomTool()],
      toolbar_location: null,
      background_fill_color: null,
      border_fill_color: null,
      outline_line_color: null,
      min_border_left: 46,
      min_border_right: 14,
      x_range: new DataRange1d({ start: 0, range_padding: 0.01, only_visible: true }),
      y_range: new DataRange1d({ range_padding: 0.12, only_visible: true, ...start }),
    }));
    const field = (name) => ({ field: name });
    this.groups = data.groups.map(({ name }) => {
      const empty = { x: [], median: [], low: [], high: [], ceiling: [] };
      const source = new ColumnDataSource({ data: empty });
      const line = (y, style) => figure.line(field("x"), field(y), { source, ...style });
      return {
        source,
        band: figure.varea(field("x"), field("low"), field("high"), { source, fill_alpha: 0.18 }),
        ceiling: line("ceiling", { line_width: 1.25, line_dash: [5, 4] }),
        curve: Object.assign(line("median", { line_width: 1.75, line_join: "round" }), { name }),
      };
    });
    const renderers = this.groups.map(({ curve }) => curve);
    const tooltips = [["", "$name: @median{0,0.[000]} at @x{0,0.[0]}"]];
    figure.add_tools(new HoverTool({ tooltips, mode: "vline", renderers }));
    this.#box.ondblclick = () => figure.reset.emit();
    this.#applyTheme();
    onThemeChange(() => this.#applyTheme());
    const heading = element("h2", {}, `${title} `, this.#note);
    this.#card = element("div", { className: "card", hidden: true }, heading, this.#box);
    byId("charts").append(this.#card);
  }

  show(group, isVisible) {
    const { band, ceiling, curve } = this.groups[group];
    band.visible = ceiling.visible = curve.visible = isVisible;
  }

  update(data) {
    this.isStale ||= data.groups.some(({ curves }, i) => curves !== this.#data.groups[i].curves);
    this.#data = data;
  }

  async draw() {
    this.isStale = false;
    const { groups, runs } = this.#data;
    const curves = groups.map((group) => group.curves[this.index]);
    if (!curves.some(Boolean)) return;
    const longest = Math.max(...curves.map((curve) => curve?.x.at(-1) ?? 0));
    const [unit, name] = UNITS[this.x].findLast(([, , from]) => longest >= from);
    const ceilings = groups.map((group) => (this.isSpeed && runs[group.runs[0]].ceiling) || NaN);
    curves.forEach((curve, i) => {
      if (!curve) return;
      const [x, ceiling] = [curve.x.map((x) => x / unit), curve.x.map(() => ceilings[i])];
      this.groups[i].source.data = { ...curve, x, ceiling };
    });
    this.#note.textContent = `by ${name}${ceilings.some(Boolean) ? "; the ceiling is dashed" : ""}`;
    const isSmall = curves.every((curve) => (curve?.median ?? []).every((y) => Math.abs(y) < 1));
    this.figure.left[0].formatter.format = isSmall ? "0.[000000]" : "0.[000]a";
    if (!this.#card.hidden) return;
    this.#card.hidden = false;
    await Bokeh.Plotting.show(this.figure, this.#box);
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
    this.groups.forEach(({ band, ceiling, curve }, i) => {
      band.glyph.fill_color = ceiling.glyph.line_color = curve.glyph.line_color = groupColour(i);
      // Bokeh would draw a curve under the pointer in its own default colour.
      for (const each of [band, ceiling, curve]) each.hover_glyph = null;
    });
  }
}
