// <live-charts>: the charts inside it share one view (axis, zoom, scale, smoothing) and one cursor.
//
// A chart fetches its series while it is visible, and again when the zoom changes. It appends the new points of a
// single attempt or node. Points from several sources are merged by the server, so the chart fetches them again.

import { setText } from "./format.js";
import { getJson, readFromUrl, saveInUrl } from "./page.js";
import { Plot } from "./plot.js";
import { TopicSet } from "./socket.js";

const BUCKETS = 500;
const COMPARED_BUCKETS = 12_000;
// After this many live points, the server's buckets are fetched again.
const APPENDED_POINTS = 1500;
const RELOAD_PAUSE_MS = 1000;
const MAX_RETRY_MS = 30_000;
// A chart of more runs keeps the server busy. Such charts take turns, so that the first are drawn while the rest load.
const MANY_RUNS = 12;
const lanes = [Promise.resolve(), Promise.resolve(), Promise.resolve()];

function inTurn(work) {
  lanes.push(lanes.shift().then(work));
  return lanes.at(-1);
}

class Chart {
  isVisible = false;
  #lines = null;
  #isOutdated = true;
  #isClosed = false;
  #appended = 0;
  #cursor = 0;
  // This collects the deltas that arrive during a fetch. It is null when no fetch is running.
  #pendingDeltas = null;
  #timer = null;
  #pauseMs = RELOAD_PAUSE_MS;

  constructor(element, group) {
    const { kind, name, json = "{}" } = element.dataset;
    const panel = JSON.parse(json);
    Object.assign(this, { group, kind, name, metrics: panel.metrics });
    this.viewer = panel.x || panel.log ? this.#withOwnView(panel) : group;
    this.plot = new Plot(element, this.viewer);
  }

  /** Stand in for the group, for a panel that has its own scale, or its own axis with its own zoom and cursor. */
  #withOwnView({ x, log }) {
    const { group } = this;
    const own = { ...(log && { log }), ...(x && { axis: x, zoom: null }) };
    const change = (changes) => {
      Object.assign(own, changes);
      this.invalidate(true);
    };
    return {
      get view() { return { ...group.view, ...own }; },
      get runs() { return group.runs; },
      get highlighted() { return group.highlighted; },
      highlight: (run) => group.highlight(run),
      change: x ? change : (changes) => group.change(changes),
      pointAt: (place) => (x ? this.plot : group).pointAt(place),
      hasOwnAxis: Boolean(x),
    };
  }

  /** Return whether the lines need more than one stored series each, so that only the server can extend them. */
  get isComputed() {
    return Boolean(this.metrics) || this.viewer.view.axis.startsWith("metrics.");
  }

  close() {
    this.#isClosed = true;
    this.isVisible = false;
    this.plot.destroy();
  }

  invalidate(isUrgent) {
    this.#isOutdated = true;
    if (isUrgent) this.load();
    else this.#timer ??= setTimeout(() => this.load(), this.#pauseMs);
  }

  async load() {
    clearTimeout(this.#timer);
    this.#timer = null;
    if (!this.#isOutdated || !this.isVisible || this.#pendingDeltas || document.hidden) return;
    this.#isOutdated = false;
    this.#pendingDeltas = [];
    const request = () => [this.group.getAttribute(this.isComputed ? "lines" : "source"), this.group.query(this)];
    let source, query, started;
    const fetchLines = () => {
      [[source, query], started] = [request(), performance.now()];
      return this.#isClosed ? null : getJson(source, query);
    };
    const answer = await (this.group.runs.size > MANY_RUNS ? inTurn(fetchLines) : fetchLines());
    if (this.#isClosed) return;
    const early = this.#pendingDeltas;
    this.#pendingDeltas = null;
    if (JSON.stringify([source, query]) !== JSON.stringify(request())) return this.invalidate(true);
    if (!answer) {
      this.plot.showFailure();
      this.invalidate();
      this.#pauseMs = Math.min(2 * this.#pauseMs, MAX_RETRY_MS);
      return;
    }
    this.#pauseMs = Math.max(RELOAD_PAUSE_MS, 4 * (performance.now() - started));
    this.#lines = (answer.results ?? [answer]).map((series) => lineOf(series, query.axis));
    [this.#cursor, this.#appended] = [answer.cursor, 0];
    this.plot.show(this.#lines);
    for (const delta of early) this.receive(delta);
    if (this.#isOutdated) this.invalidate();
  }

  receive(delta) {
    if (this.isComputed) return this.invalidate();
    const points = delta.series?.[`${this.kind}:${this.name}`];
    if (delta.series && !points) return;
    if (points?.reload) return this.invalidate();
    if (points && this.#pendingDeltas) return this.#pendingDeltas.push(delta);
    if (!points || !this.#lines || !this.isVisible || this.#isOutdated) return this.invalidate();
    if (delta.cursor <= this.#cursor) return;
    const [line] = this.#lines;
    // Once steps have repeated, only the server can tell where new points belong.
    if (line.position) return this.invalidate();
    const { axis, zoom } = this.group.view;
    for (const [index, x] of positions({ ...points, origin: line.origin }, axis).entries()) {
      if (zoom && (x < zoom[0] || x > zoom[1])) continue;
      if (x <= line.x.at(-1) || ++this.#appended > APPENDED_POINTS) return this.invalidate();
      const last = Number(points.value[index]);
      const finite = Number.isFinite(last) ? last : null;
      const row = { x, step: points.step[index], last, mean: finite, min: finite, max: finite, count: 1, nonfinite: Number(finite === null) };
      for (const column in row) line[column].push(row[column]);
    }
    this.plot.show(this.#lines);
  }
}

function positions({ step, position, time, origin }, axis) {
  return axis === "step" ? [...(position ?? step)] : axis === "time" ? time : time.map((moment) => moment - origin);
}

function lineOf(series, axis) {
  const last = series.last.map(Number);
  if (series.x) return { ...series, last };
  const resumes = series.resumes?.map(({ position, time }) => (axis === "step" ? position : time - series.origin));
  // A sweep's tasks are drawn like separate runs.
  return { ...series, run: series.run ?? series.task, x: positions(series, axis), last, resumes };
}

class LiveCharts extends HTMLElement {
  static observedAttributes = ["topics", "source", "lines"];
  #charts = new Map();
  #isOfReadings = this.hasAttribute("readings");
  #topics = new TopicSet((message) => this.#each((chart) => (message.type === "snapshot" ? chart.invalidate() : chart.receive(message))));
  #observer = new IntersectionObserver((entries) => entries.forEach((entry) => this.#onVisibility(entry)), { rootMargin: "300px" });
  // This maps a run's number to its index and its button in the legend.
  runs = new Map();
  view = this.#viewFromUrl();
  highlighted = null;

  constructor() {
    super();
    this.addEventListener("input", ({ target }) => {
      const { view: name } = target.dataset;
      if (name === "axis") this.change({ axis: target.value, zoom: null });
      else if (name) this.change({ [name]: name === "log" ? target.checked : target.valueAsNumber });
    });
    this.addEventListener("submit", (event) => {
      event.preventDefault();
      const { q, charts } = event.target.elements;
      saveInUrl(q ? { q: q.value.trim(), page: null, group: null } : { charts: charts?.value.trim(), chart_page: null });
      location.reload();
    });
    this.addEventListener("click", ({ target }) => {
      const run = Number(target.closest("[data-run]")?.dataset.run);
      const { hidden } = this.view;
      if (run) this.change({ hidden: hidden.includes(run) ? hidden.filter((other) => other !== run) : [...hidden, run] });
      if (target.closest("[data-unzoom]")) this.change({ zoom: null });
      // The server rendered this link before the view changed, so add the current view to it.
      const link = target.closest(".section-head > a, .pager a");
      if (link?.pathname === location.pathname) link.search = this.#withView(link.search);
    });
    this.addEventListener("pointerover", ({ target }) => target.closest(".legend") && this.highlight(Number(target.closest("[data-run]")?.dataset.run) || null));
    this.addEventListener("pointerleave", ({ target }) => target.matches(".legend") && this.highlight(null), true);
  }

  connectedCallback() {
    this.#topics.set(this.getAttribute("topics"));
    this.findCharts();
  }

  disconnectedCallback() {
    this.#topics.set("");
    // A page update may move these charts' elements to another group.
    this.#observer.disconnect();
    this.#each((chart) => chart.close());
    this.#charts.clear();
  }

  attributeChangedCallback(name, before, after) {
    if (before === null || before === after) return;
    if (name === "topics") this.#topics.set(after);
    // Fetch again: a run that just ended may have sent points that were missed, and a new source has other lines.
    this.#each((chart) => chart.invalidate());
  }

  findCharts() {
    for (const [element, chart] of this.#charts) {
      if (element.isConnected) continue;
      chart.close();
      this.#observer.unobserve(element);
      this.#charts.delete(element);
    }
    for (const element of this.querySelectorAll(".plot")) this.#observer.observe(element);
    this.#readLegend();
    this.#showControls();
  }

  /** Read the legend again, since a flow gains tasks while its page is open and a comparison may lose a run. */
  #readLegend() {
    const before = [...this.runs.keys()].join();
    this.runs = new Map([...this.querySelectorAll("[data-run]")].map((button, index) => [Number(button.dataset.run), { index, button }]));
    if (before !== [...this.runs.keys()].join()) this.#each((chart) => chart.invalidate(true));
  }

  loadOutdated() {
    this.#each((chart) => chart.load());
  }

  query({ kind, name, metrics = [name], viewer, isComputed }) {
    const { axis, zoom } = viewer.view;
    const buckets = Math.min(BUCKETS, Math.ceil(COMPARED_BUCKETS / (this.runs.size || 1) / metrics.length));
    if (isComputed) return { metric: metrics, axis, buckets, start: zoom?.[0], end: zoom?.[1] };
    const isOfNode = this.hasAttribute("seconds");
    this.start ??= isOfNode ? this.getAttribute("now") - this.getAttribute("seconds") : null;
    return { name, axis, buckets, kind: isOfNode || this.classList.contains("is-comparing") ? null : kind, start: zoom?.[0] ?? this.start, end: zoom?.[1] };
  }

  change(changes) {
    Object.assign(this.view, changes);
    saveInUrl(this.#viewAsQuery());
    this.#showControls();
    const needsData = "zoom" in changes;
    this.#each((chart) => {
      if ("axis" in changes) chart.plot.show(null);
      else chart.plot.draw();
      if (needsData) chart.invalidate(true);
    });
  }

  /** Move every chart's cursor to x, or hide the cursors if x is null. */
  pointAt(x) {
    this.#each((chart) => chart.isVisible && !chart.viewer.hasOwnAxis && chart.plot.pointAt(x));
  }

  highlight(run) {
    if (run === this.highlighted) return;
    this.highlighted = run;
    this.#each((chart) => chart.isVisible && chart.plot.repaint());
  }

  #each(action) {
    for (const chart of this.#charts.values()) action(chart);
  }

  #onVisibility({ target, isIntersecting }) {
    if (isIntersecting && !this.#charts.has(target)) this.#charts.set(target, new Chart(target, this));
    const chart = this.#charts.get(target);
    if (!chart) return;
    chart.isVisible = isIntersecting;
    chart.load();
  }

  #viewFromUrl() {
    const zoom = readFromUrl(this.#isOfReadings ? "period" : "zoom")?.split(",").map(Number);
    const view = { zoom: zoom?.length === 2 && zoom.every(Number.isFinite) && zoom[0] < zoom[1] ? zoom : null };
    if (this.#isOfReadings) return { ...view, axis: "time", log: false, smoothing: 0, hidden: [] };
    const axis = readFromUrl("axis");
    return {
      ...view,
      axis: axis === "elapsed" || (axis?.startsWith("metrics.") && this.hasAttribute("lines")) ? axis : "step",
      log: readFromUrl("log") === "1",
      smoothing: Math.min(Math.max(Number(readFromUrl("smoothing")) || 0, 0), 0.99),
      hidden: readFromUrl("hidden")?.split(",").map(Number) ?? [],
    };
  }

  #viewAsQuery() {
    const { zoom, axis, log, smoothing, hidden } = this.view;
    if (this.#isOfReadings) return { period: zoom?.join() };
    return { zoom: zoom?.join(), axis: axis === "step" ? null : axis, log: Number(log), smoothing, hidden: hidden.join() };
  }

  #withView(search) {
    const query = new URLSearchParams(search);
    for (const [name, value] of Object.entries(this.#viewAsQuery())) value ? query.set(name, value) : query.delete(name);
    return query.toString();
  }

  #showControls() {
    for (const control of this.querySelectorAll("[data-view]")) {
      control[control.type === "checkbox" ? "checked" : "value"] = this.view[control.dataset.view];
    }
    for (const output of this.querySelectorAll(".chart-controls output")) setText(output, this.view.smoothing.toFixed(2));
    for (const button of this.querySelectorAll("[data-unzoom]")) button.hidden = !this.view.zoom;
    for (const hint of this.querySelectorAll("[data-zoom-hint]")) hint.hidden = Boolean(this.view.zoom);
    for (const [run, { button }] of this.runs) button.ariaPressed = !this.view.hidden.includes(run);
    for (const link of document.querySelectorAll("[data-keeps-view] a")) link.search = this.#withView(link.search);
  }
}

customElements.define("live-charts", LiveCharts);
const allGroups = () => document.querySelectorAll("live-charts");
document.addEventListener("pagechange", () => allGroups().forEach((group) => group.findCharts()));
document.addEventListener("visibilitychange", () => allGroups().forEach((group) => group.loadOutdated()));
