// Draws a chart's lines: each bucket's mean, a band from its min to its max, and a mark for NaN or ±Inf.
//
// The lines are painted here, not by uPlot, whose series must all share their x values.

import { colour, frame, formatPosition } from "./axes.js";
import { formats, setText, distinguishingFormat } from "./format.js";
import { extent, longestNormalGap, nearest, smoothed, span } from "./lines.js";

const TIP_ROWS = 8;
// These tell a panel's metrics apart, as in drawing.py.
const DASHES = [[], [6, 4], [2, 3], [10, 3, 2, 3]];
const MIN_DRAG_PIXELS = 5;
// Larger values are not drawn, since computing a scale from them would overflow.
const MAX_VALUE = 1e300;

const part = (className) => Object.assign(document.createElement("div"), { className, hidden: true });

/** Format a bucket's single value, or the range of its values. */
function logged(line, index, format) {
  const [low, high] = [line.min[index], line.max[index]];
  return low === high ? format(low ?? line.last[index]) : `${format(low)} – ${format(high)}`;
}

export class Plot {
  #element;
  #group;
  #frame = null;
  #frameKind = "";
  #lines = null;
  #shown = [];
  #ranges = { x: [0, 1], y: [1, 10] };
  #hasFailed = false;
  #pointed = null;
  #dragStart = null;
  #cursor = part("plot-cursor");
  #band = part("plot-drag");
  #tip = part("tip");
  #listening = new AbortController();
  #resizing = new ResizeObserver(() => this.#frame?.setSize({ width: this.#element.clientWidth, height: this.#element.clientHeight }));

  constructor(element, group) {
    this.#element = element;
    this.#group = group;
    this.unit = element.dataset.format;
    this.readout = element.parentElement.querySelector(".chart-value");
    this.#resizing.observe(element);
    const { signal } = this.#listening;
    document.addEventListener("themechange", this.repaint, { signal });
    element.addEventListener("keydown", (event) => this.#onKey(event), { signal });
    element.addEventListener("blur", () => group.pointAt(null), { signal });
  }

  repaint = () => this.#frame?.redraw(false, true);

  /** Draw these lines. `lines` is null while there is nothing to show yet. */
  show(lines) {
    this.#lines = lines;
    this.#hasFailed = false;
    this.draw();
  }

  /** Say that loading failed until the next `show`, and keep the lines already drawn. */
  showFailure() {
    this.#hasFailed = true;
    this.pointAt(this.#pointed);
  }

  draw() {
    const { runs, view: { axis, log, smoothing, hidden } } = this.#group;
    if (this.#frameKind !== `${axis} ${log}`) this.#makeFrame(axis, log);
    this.#shown = (this.#lines ?? [])
      .filter((line) => line.x.length && !hidden.includes(line.run) && (!runs.size || runs.has(line.run)))
      .map((line) => ({ ...line, y: smoothing ? smoothed(line.mean, smoothing) : line.mean }));
    this.#ranges = { x: this.#xRange(), y: this.#yRange() };
    this.#frame.root.classList.toggle("has-data", this.#shown.length > 0);
    this.#frame.setData([this.#ranges.x, this.#ranges.y]);
    // uPlot applies new scales in a microtask.
    queueMicrotask(() => this.pointAt(this.#pointed));
  }

  pointAt(x) {
    this.#pointed = x;
    const [low, high] = this.#ranges.x;
    this.#cursor.hidden = x === null || x < low || x > high;
    this.#cursor.style.left = `${(100 * (x - low)) / (high - low)}%`;
    setText(this.readout, this.#readoutText(x));
  }

  destroy() {
    this.#resizing.disconnect();
    this.#frame?.destroy();
    this.#listening.abort();
  }

  #makeFrame(axis, log) {
    this.#frame?.destroy();
    this.#frameKind = `${axis} ${log}`;
    const options = { axis, log, unit: this.unit, ranges: () => this.#ranges, onDraw: (plot) => this.#paint(plot) };
    this.#frame = frame(this.#element, options);
    const { over } = this.#frame;
    over.append(this.#cursor, this.#band, this.#tip);
    over.addEventListener("pointerdown", (event) => {
      if (event.button) return;
      this.#dragStart = this.#place(event).share;
      over.setPointerCapture(event.pointerId);
    });
    over.addEventListener("pointermove", (event) => this.#onMove(this.#place(event)));
    over.addEventListener("pointerup", (event) => this.#endDrag(this.#place(event).share));
    for (const type of ["pointerleave", "pointercancel"]) over.addEventListener(type, () => this.#onLeave());
    over.addEventListener("dblclick", () => this.#group.change({ zoom: null }));
  }

  #isDrawable = (value) => value !== null && Math.abs(value) < MAX_VALUE && (!this.#group.view.log || value > 0);

  #xRange() {
    const [low, high] = this.#group.view.zoom ?? extent(this.#shown.map(span), () => true) ?? [0, 1];
    return low < high ? [low, high] : [low - 1, high + 1];
  }

  #yRange() {
    const [low, high] = extent(this.#shown.flatMap((line) => [line.min, line.max]), this.#isDrawable) ?? [1, 10];
    if (this.#group.view.axis === "time") return [0, Math.max(1.1 * high, 4)];
    if (this.#group.view.log) return [low / (high / low) ** 0.04 / 1.02, high * 1.02].map((end) => Math.min(Math.max(end, 1e-300), MAX_VALUE));
    const margin = Math.max(0.06 * (high - low), 1e-9 * Math.abs(high)) * (low < high) || 0.1 * Math.abs(high) || 1;
    return [low - margin, high + margin];
  }

  #paint(plot) {
    const { ctx, bbox } = plot;
    const { runs, highlighted } = this.#group;
    const size = 4 * devicePixelRatio;
    ctx.save();
    ctx.clip(new Path2D(`M${bbox.left - size} 0h${bbox.width + 2 * size}V${bbox.top + bbox.height}H${bbox.left - size}z`));
    ctx.lineJoin = ctx.lineCap = "round";
    for (const line of this.#shown.toSorted((a, b) => (a.run === highlighted) - (b.run === highlighted))) {
      const isFaded = highlighted !== null && line.run !== highlighted;
      const xs = line.x.map((x) => plot.valToPos(x, "x", true));
      ctx.strokeStyle = ctx.fillStyle = colour(runs.get(line.run)?.index ?? "accent");
      const { band, path } = this.#paths(plot, line, xs);
      ctx.globalAlpha = (isFaded ? 0.3 : 1) * (this.#shown.length > 1 && line.run !== highlighted ? 0.1 : 0.22);
      ctx.lineWidth = devicePixelRatio;
      ctx.fill(band);
      // The band is also outlined, since a lone spike has no area to fill.
      ctx.globalAlpha *= 1.5;
      ctx.stroke(band);
      ctx.globalAlpha = isFaded ? 0.25 : 1;
      ctx.lineWidth = devicePixelRatio * (line.run === highlighted || runs.get(line.run)?.button.hasAttribute("data-baseline") ? 2.5 : this.#shown.length > 20 ? 1 : 1.5);
      ctx.setLineDash(DASHES[(line.place ?? 0) % DASHES.length].map((length) => length * devicePixelRatio));
      ctx.stroke(path);
      ctx.lineWidth = devicePixelRatio;
      ctx.setLineDash([devicePixelRatio, size]);
      for (const x of line.resumes ?? []) ctx.stroke(new Path2D(`M${plot.valToPos(x, "x", true)} ${bbox.top}v${bbox.height}`));
      ctx.setLineDash([]);
      if (!runs.size) ctx.fillStyle = colour("bad");
      for (const [index, x] of xs.entries()) {
        if (line.nonfinite[index]) ctx.fill(new Path2D(`M${x - size} ${bbox.top - 2 * size}h${2 * size}l${-size} ${1.6 * size}z`));
      }
    }
    ctx.restore();
  }

  /** Build the paths of a line and its band, with a separate piece for each unbroken stretch. */
  #paths(plot, line, xs) {
    const [band, path] = [new Path2D(), new Path2D()];
    const longestGap = this.#group.view.axis === "time" ? longestNormalGap(line.x) : Infinity;
    const y = (value) => plot.valToPos(Math.min(Math.max(value, this.#ranges.y[0]), this.#ranges.y[1]), "y", true);
    const hasBand = this.#group.view.smoothing || line.count.some((count) => count > 1);
    let stretch = [];
    const close = () => {
      for (const [place, index] of stretch.entries()) path[place ? "lineTo" : "moveTo"](xs[index], y(line.y[index]));
      if (stretch.length === 1) path.arc(xs[stretch[0]], y(line.y[stretch[0]]), 1.5 * devicePixelRatio, 0, 7);
      if (hasBand) {
        for (const [place, index] of stretch.entries()) band[place ? "lineTo" : "moveTo"](xs[index], y(line.max[index]));
        for (const index of stretch.reverse()) band.lineTo(xs[index], y(line.min[index]));
      }
      stretch = [];
    };
    for (const [index, value] of line.y.entries()) {
      if (!this.#isDrawable(value) || line.x[index] - line.x[index - 1] > longestGap) close();
      if (this.#isDrawable(value)) stretch.push(index);
    }
    close();
    return { band, path };
  }

  #readoutText(x) {
    if (this.#hasFailed) return `${this.#lines ? "Not up to date" : "Could not be loaded"}. Trying again…`;
    if (!this.#shown.length) return this.#lines ? "No data in this range" : "";
    const { axis, log } = this.#group.view;
    const format = formats[this.unit];
    const [line] = this.#shown;
    const isComparing = this.#group.runs.size > 0;
    const isInOrderLogged = axis === "step" && this.#shown.some((one) => one.position);
    if (x === null) {
      const warnings = [
        this.#shown.some((one) => one.nonfinite.some(Boolean)) && "▼ NaN or Inf",
        log && this.#shown.some((one) => one.min.some((value) => value !== null && value <= 0)) && "≤ 0 not drawn",
        this.#shown.some((one) => one.resumes?.length) && "┊ resumed",
        isInOrderLogged && "steps repeat: in the order logged",
      ];
      return [...warnings, !isComparing && format(line.last.at(-1))].filter(Boolean).join(" · ");
    }
    if (isComparing) return isInOrderLogged ? "in the order logged" : formatPosition(axis, axis === "step" ? Math.round(x) : x);
    const index = nearest(line.x, x);
    const notes = this.#notes(line, index, format);
    return [formatPosition(axis, (axis === "step" ? line.step : line.x)[index]), logged(line, index, format), ...notes].join(" · ");
  }

  /** Describe the mean or smoothed value that is drawn at a bucket, where it differs from the logged value. */
  #notes(line, index, format) {
    return [
      line.min[index] !== line.max[index] && `mean ${format(line.mean[index])}`,
      this.#group.view.smoothing && line.y[index] !== null && `smoothed ${format(line.y[index])}`,
    ].filter(Boolean);
  }

  #place({ clientX, clientY }) {
    const { left, top, width } = this.#frame.over.getBoundingClientRect();
    return { share: Math.min(Math.max((clientX - left) / width, 0), 1), top: clientY - top };
  }

  #xAt(share) {
    const [low, high] = this.#ranges.x;
    return low + share * (high - low);
  }

  #onMove({ share, top }) {
    this.#group.pointAt(this.#xAt(share));
    this.#band.hidden = this.#dragStart === null;
    Object.assign(this.#band.style, { left: `${100 * Math.min(share, this.#dragStart)}%`, width: `${100 * Math.abs(share - this.#dragStart)}%` });
    if (this.#group.runs.size) this.#showTip(share, top);
  }

  #onLeave() {
    this.#dragStart = null;
    this.#band.hidden = this.#tip.hidden = true;
    this.#group.pointAt(null);
    this.#group.highlight(null);
  }

  #endDrag(share) {
    const start = this.#dragStart;
    this.#dragStart = null;
    this.#band.hidden = true;
    if (start === null || Math.abs(share - start) * this.#frame.over.clientWidth < MIN_DRAG_PIXELS) return;
    this.#zoomTo(this.#xAt(Math.min(start, share)), this.#xAt(Math.max(start, share)));
  }

  #zoomTo(low, high) {
    const { axis } = this.#group.view;
    if (axis.startsWith("metrics.")) return this.#group.change({ zoom: [low, high].map((end) => Number(end.toPrecision(9))) });
    const scale = axis === "step" ? 1 : 1000;
    this.#group.change({ zoom: [Math.floor(low * scale) / scale, Math.ceil(high * scale) / scale] });
  }

  #onKey(event) {
    const [low, high] = this.#ranges.x;
    const [x, span] = [this.#pointed ?? (low + high) / 2, high - low];
    const actions = {
      ArrowLeft: () => this.#group.pointAt(Math.max(low, x - span / 50)),
      ArrowRight: () => this.#group.pointAt(Math.min(high, x + span / 50)),
      "+": () => this.#zoomTo(x - span / 4, x + span / 4),
      "-": () => this.#zoomTo(x - span, x + span),
      Escape: () => this.#group.change({ zoom: null }),
    };
    if (!actions[event.key] || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    actions[event.key]();
  }

  /** Show the runs nearest to the pointer, highest value first. */
  #showTip(share, top) {
    const x = this.#xAt(share);
    const slack = (this.#ranges.x[1] - this.#ranges.x[0]) / 30;
    // The band's edges count too, since the tip of a spike is far from the line.
    const distance = ({ y, min, max }, index) => Math.min(...[y, min, max].map((values) => Math.abs(this.#frame.valToPos(values[index] ?? NaN, "y") - top) || 1e9));
    const rows = this.#shown
      .filter((line) => line.x[0] - slack <= x && x <= line.x.at(-1) + slack)
      .map((line) => ({ line, index: nearest(line.x, x) }))
      .map(({ line, index }) => ({ line, index, run: line.run, value: line.max[index] ?? line.last[index], distance: distance(line, index) }))
      .sort((a, b) => a.distance - b.distance)
      .slice(0, TIP_ROWS);
    this.#group.highlight(rows[0]?.distance < 24 ? rows[0].run : null);
    this.#tip.hidden = !rows.length;
    this.#tip.classList.toggle("is-left", share > 0.5);
    const format = distinguishingFormat(rows.map((row) => row.value));
    this.#tip.replaceChildren(...rows.sort((a, b) => b.value - a.value).map(({ line, index, run }) => {
      const notes = this.#notes(line, index, formats.number);
      if (this.#shown.some(({ place }) => place)) notes.unshift(line.name);
      if (line.position) notes.unshift(formatPosition("step", line.step[index]));
      const row = Object.assign(document.createElement("p"), { className: `run-label${run === this.#group.highlighted ? " is-nearest" : ""}` });
      row.append(...this.#group.runs.get(run).button.cloneNode(true).childNodes, Object.assign(document.createElement("b"), { textContent: logged(line, index, format) }));
      if (notes.length) row.append(Object.assign(document.createElement("small"), { textContent: notes.join(" · ") }));
      return row;
    }));
  }
}
