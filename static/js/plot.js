// Draws one series with uPlot: the last value of each bucket, a band from its min to its max, and a mark for NaN or ±Inf.

import uPlot from "../vendor/uplot.js";
import { formats, setText } from "./format.js";

const FONT = "11px Inter, system-ui, sans-serif";
const BYTE_STEPS = Array.from({ length: 50 }, (_, power) => 2 ** power);
const WHOLE_STEPS = Array.from({ length: 48 }, (_, index) => [1, 2, 5][index % 3] * 10 ** Math.floor(index / 3));
const compact = new Intl.NumberFormat("en-US", { notation: "compact", maximumSignificantDigits: 4 });

// A canvas cannot read light-dark(), so an element resolves each colour.
let palette = {};
function colour(name, opacity = 1) {
  if (!palette[name]) {
    const probe = document.body.appendChild(document.createElement("i"));
    probe.style.color = `var(--${name})`;
    palette[name] = getComputedStyle(probe).color;
    probe.remove();
  }
  return palette[name].replace(")", `, ${opacity})`);
}
document.addEventListener("themechange", () => (palette = {}));

function clock(seconds, stepSeconds = 0) {
  const parts = stepSeconds >= 86400
    ? { month: "short", day: "numeric" }
    : { hour: "2-digit", minute: "2-digit", second: stepSeconds < 60 ? "2-digit" : undefined, hourCycle: "h23" };
  return new Date(1000 * seconds).toLocaleString("en-GB", parts);
}

function tick(value) {
  const size = Math.abs(value);
  if (size >= 1e15 || (size > 0 && size < 1e-4)) return value.toExponential(1);
  return size >= 1e4 ? compact.format(value) : String(Number(value.toPrecision(6)));
}

export class Plot {
  #rows;
  #plot;
  #resizing;
  #redraw = () => this.#plot.redraw(false, true);

  constructor(element, axis) {
    this.axis = axis;
    this.unit = element.dataset.format;
    this.readout = element.parentElement.querySelector(".chart-value");
    this.#plot = new uPlot(this.#options(element), [[], [], [], []], element);
    this.#resizing = new ResizeObserver(() => this.#plot.setSize({ width: element.clientWidth, height: element.clientHeight }));
    this.#resizing.observe(element);
    document.addEventListener("themechange", this.#redraw);
  }

  show(rows) {
    this.#rows = rows;
    this.#plot.root.classList.toggle("has-data", rows.x.length > 0);
    this.#plot.setData([rows.x, rows.last.map((value) => (Number.isFinite(value) ? value : null)), rows.max, rows.min]);
    this.#showReadout();
  }

  destroy() {
    this.#resizing.disconnect();
    this.#plot.destroy();
    document.removeEventListener("themechange", this.#redraw);
  }

  #options(element) {
    const isReading = this.axis === "time";
    const axis = { font: FONT, stroke: () => colour("muted"), ticks: { show: false } };
    const gaps = (plot, _series, _first, _last, known) => (isReading ? silences(plot) : known);
    const bound = { width: 0, points: { show: false }, gaps };
    return {
      width: element.clientWidth,
      height: element.clientHeight,
      padding: [12, 24, 0, 0],
      legend: { show: false },
      cursor: { y: false, drag: { x: false, y: false }, points: { size: (_plot, series) => (series === 1 ? 6 : 0) } },
      scales: {
        x: { time: isReading, range: (_plot, low, high) => (low === high ? [low - 1, high + 1] : [low, high]) },
        y: isReading ? { range: (_plot, _low, high) => [0, Math.max(1.1 * high, 4)] } : {},
      },
      axes: [
        {
          ...axis,
          size: 28,
          space: 84,
          grid: { show: false },
          ...(isReading ? {} : { incrs: WHOLE_STEPS }),
          values: (_plot, splits, _axis, _space, step) => splits.map((x) => (isReading ? clock(x, step) : tick(x))),
        },
        {
          ...axis,
          size: this.unit === "megahertz" ? 78 : 60,
          space: 32,
          grid: { stroke: () => colour("line"), width: 1 },
          ...(isReading ? { incrs: this.unit === "bytes" ? BYTE_STEPS : WHOLE_STEPS } : {}),
          values: (_plot, splits) => splits.map(isReading ? formats[this.unit] : tick),
        },
      ],
      series: [{}, { stroke: () => colour("accent"), width: 1.5, gaps, points: { show: (plot) => plot.data[0].length < 3 } }, bound, bound],
      bands: [{ series: [2, 3], fill: () => colour("accent", 0.3) }],
      hooks: { setCursor: [() => this.#showReadout()], draw: [(plot) => this.#markNonfinite(plot)] },
    };
  }

  #showReadout() {
    if (!this.#rows?.x.length) return setText(this.readout, this.#rows ? "No data in this range" : "");
    const pointed = this.#plot.cursor.idx;
    const index = Math.min(pointed ?? Infinity, this.#rows.x.length - 1);
    const x = this.#rows.x[index];
    const where = pointed == null ? "" : `${this.axis === "time" ? clock(x) : `step ${formats.number(x)}`} · `;
    const warning = this.#rows.nonfinite.some(Boolean) ? "▼ NaN or Inf · " : "";
    setText(this.readout, (where || warning) + formats[this.unit](this.#rows.last[index]));
  }

  #markNonfinite({ ctx, bbox, valToPos }) {
    const size = 4 * devicePixelRatio;
    ctx.save();
    ctx.fillStyle = colour("bad");
    for (const [index, count] of this.#rows?.nonfinite.entries() ?? []) {
      if (!count) continue;
      const x = valToPos(this.#rows.x[index], "x", true);
      ctx.fill(new Path2D(`M${x - size} ${bbox.top - size}h${2 * size}l${-size} ${1.6 * size}z`));
    }
    ctx.restore();
  }
}

/** Where no reading came, no line is drawn: pixel ranges of the unusually long pauses. */
function silences(plot) {
  const [times] = plot.data;
  const pauses = times.slice(1).map((time, index) => time - times[index]);
  // The first pauses are the longest regular ones, since old readings are the thinnest.
  const usual = Math.max(...[pauses, pauses.slice(0, 9)].map((some) => some.toSorted((a, b) => a - b)[some.length >> 1]));
  return pauses.flatMap((pause, index) =>
    pause > Math.max(5, 4 * usual) ? [[times[index], times[index + 1]].map((time) => plot.valToPos(time, "x", true))] : []);
}
