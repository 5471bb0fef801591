// Draws a chart's frame with uPlot: scales, ticks and grid, in the page's colours.

import uPlot from "../vendor/uplot.js";
import { duration, formats } from "./format.js";

const FONT = "11px Inter, system-ui, sans-serif";
const BYTE_STEPS = Array.from({ length: 50 }, (_, power) => 2 ** power);
const WHOLE_STEPS = Array.from({ length: 48 }, (_, index) => [1, 2, 5][index % 3] * 10 ** Math.floor(index / 3));
const TIME_STEPS = [0.001, 0.01, 0.1, 0.5, 1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, ...[1, 2, 6, 12, 24, 48, 120, 240, 1200, 12000].map((hours) => 3600 * hours)];
const compact = new Intl.NumberFormat("en-US", { notation: "compact", maximumSignificantDigits: 4 });

// A canvas cannot read light-dark(), so an element resolves each colour.
let palette = {};
document.addEventListener("themechange", () => (palette = {}));

/** Return a theme colour by its name, or a run's colour by its index in the legend. */
export function colour(key) {
  if (!palette[key]) {
    const probe = document.body.appendChild(document.createElement("i"));
    if (typeof key === "number") Object.assign(probe, { className: "swatch", style: `--run: ${key}` });
    else probe.style.background = `var(--${key})`;
    palette[key] = getComputedStyle(probe).backgroundColor;
    probe.remove();
  }
  return palette[key];
}

function clock(seconds, stepSeconds = 0) {
  const parts = stepSeconds >= 86400
    ? { month: "short", day: "numeric" }
    : { hour: "2-digit", minute: "2-digit", second: stepSeconds < 60 ? "2-digit" : undefined, hourCycle: "h23" };
  return new Date(1000 * seconds).toLocaleString("en-GB", parts);
}

/** Format a tick with enough digits to distinguish it from the next one, which is `step` away. */
function tick(value, step = value) {
  const size = Math.abs(value);
  if (size >= 1e15 || (size > 0 && size < 1e-4)) return Number(value.toPrecision(4)).toExponential();
  if (size >= 1e4) return size / Math.abs(step) < 1000 ? compact.format(value) : formats.number(value);
  return String(Number(value.toPrecision(6)));
}

export function formatPosition(axis, x) {
  return axis === "time" ? clock(x) : axis === "elapsed" ? duration(x) : `${axis.replace("metrics.", "")} ${formats.number(x)}`;
}

function xLabel(axis, x, step) {
  if (axis === "elapsed") return step < 1 ? `${Number(x.toFixed(3))} s` : duration(x);
  return axis === "time" ? clock(x, step) : tick(x, step);
}

function logTicks(_plot, _axis, low, high) {
  const decades = Math.log10(high) - Math.log10(low);
  const factors = decades < 0.7 ? [1, 1.5, 2, 3, 4, 5, 6, 8] : decades < 1.5 ? [1, 2, 5] : decades < 2.5 ? [1, 3] : [1];
  const ticks = [];
  for (let power = Math.floor(Math.log10(low)); power <= Math.log10(high); power += Math.ceil(decades / 5)) {
    ticks.push(...factors.map((factor) => factor * 10 ** power).filter((value) => value >= low && value <= high));
  }
  return ticks.length > 1 ? ticks : [low, high].map((value) => Number(value.toPrecision(4)));
}

/** Create the frame. `ranges` returns the x and y ranges for each drawing, and `onDraw` paints inside them. */
export function frame(element, { axis, log, unit, ranges, onDraw }) {
  const isReading = axis === "time";
  const common = { font: FONT, stroke: () => colour("muted"), ticks: { show: false } };
  const options = {
    width: element.clientWidth,
    height: element.clientHeight,
    padding: [12, 24, 0, 0],
    legend: { show: false },
    cursor: { show: false },
    scales: { x: { time: isReading, range: () => ranges().x }, y: { distr: log ? 3 : 1, range: () => ranges().y } },
    axes: [
      {
        ...common,
        size: 28,
        space: 84,
        grid: { show: false },
        ...(isReading || axis.startsWith("metrics.") ? {} : { incrs: axis === "step" ? WHOLE_STEPS : TIME_STEPS }),
        values: (_plot, splits, _axis, _space, step) => splits.map((x) => xLabel(axis, x, step)),
      },
      {
        ...common,
        size: unit === "megahertz" ? 78 : 60,
        space: 32,
        grid: { stroke: () => colour("line"), width: 1 },
        ...(isReading ? { incrs: unit === "bytes" ? BYTE_STEPS : WHOLE_STEPS } : {}),
        ...(log ? { splits: logTicks, filter: (_plot, splits) => splits } : {}),
        values: (_plot, splits) => splits.map((y) => (isReading ? formats[unit](y) : tick(y))),
      },
    ],
    series: [{}, { paths: () => null, points: { show: false } }],
    hooks: { draw: [onDraw] },
  };
  return new uPlot(options, [[], []], element);
}
