// <live-charts>: each chart inside it fetches its series when it comes into view, then appends the live points.

import { Plot } from "./plot.js";
import { LiveElement } from "./socket.js";

const BUCKETS = 500;
// After this many live points, the server's buckets are fetched again.
const APPENDED_POINTS = 1500;
const RELOAD_PAUSE_MS = 1000;

class Chart {
  #rows = null;
  #appended = 0;
  #cursor = 0;
  // Deltas that arrive during a fetch; null when there is none.
  #early = null;
  #timer = null;

  constructor(element, url) {
    const { kind, name } = element.dataset;
    this.key = `${kind}:${name}`;
    this.axis = kind === "metric" ? "step" : "time";
    this.url = () => url({ kind, name, axis: this.axis, buckets: BUCKETS });
    this.plot = new Plot(element, this.axis);
  }

  async load() {
    if (this.#early) return this.loadSoon();
    this.#early = [];
    const response = await fetch(this.url()).catch(() => null);
    if (response?.ok) {
      const series = await response.json();
      this.#rows = { x: series[this.axis], last: series.last.map(Number), min: series.min, max: series.max, nonfinite: series.nonfinite };
      this.#cursor = series.cursor;
      this.#appended = 0;
      this.plot.show(this.#rows);
    }
    const early = this.#early;
    this.#early = null;
    for (const delta of early) this.receive(delta);
  }

  loadSoon() {
    this.#timer ??= setTimeout(() => {
      this.#timer = null;
      this.load();
    }, RELOAD_PAUSE_MS);
  }

  receive(delta) {
    const points = delta.series?.[this.key];
    if (delta.reload || (points && !this.#rows && !this.#early)) return this.loadSoon();
    if (!points) return;
    if (this.#early) return this.#early.push(delta);
    if (delta.cursor <= this.#cursor) return;
    const rows = this.#rows;
    for (const [index, x] of points[this.axis].entries()) {
      // A step that is logged again or out of order belongs in an earlier bucket.
      if (x <= rows.x.at(-1) || ++this.#appended > APPENDED_POINTS) return this.loadSoon();
      const value = Number(points.value[index]);
      const bound = Number.isFinite(value) ? value : null;
      const row = { x, last: value, min: bound, max: bound, nonfinite: Number(bound === null) };
      for (const column in row) rows[column].push(row[column]);
    }
    this.plot.show(rows);
  }
}

class LiveCharts extends LiveElement {
  #charts = new Map();
  #inView = new IntersectionObserver((entries) => {
    for (const { target, isIntersecting } of entries) if (isIntersecting) this.#start(target);
  }, { rootMargin: "400px" });

  receive(message) {
    if (message.type === "snapshot") this.findCharts();
    for (const chart of this.#charts.values()) message.type === "snapshot" ? chart.load() : chart.receive(message);
  }

  findCharts() {
    for (const [element, chart] of this.#charts) {
      if (element.isConnected) continue;
      chart.plot.destroy();
      this.#charts.delete(element);
    }
    for (const element of this.querySelectorAll(".plot")) if (!this.#charts.has(element)) this.#inView.observe(element);
  }

  #start(element) {
    this.#inView.unobserve(element);
    const chart = new Chart(element, (query) => this.#url(query));
    this.#charts.set(element, chart);
    chart.load();
  }

  #url({ kind, ...query }) {
    const url = new URL(this.getAttribute("source"), location.href);
    const isNode = this.hasAttribute("seconds");
    const more = isNode ? { start: this.getAttribute("now") - this.getAttribute("seconds") } : { kind };
    for (const [name, value] of Object.entries({ ...query, ...more })) url.searchParams.set(name, value);
    return url;
  }
}

customElements.define("live-charts", LiveCharts);
document.addEventListener("pagechange", () => document.querySelector("live-charts")?.findCharts());
