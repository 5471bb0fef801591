// <live-card>: fills the figures, sparklines and last line that the server laid out inside it.

import { plain } from "./ansi.js";
import { duration, formats, setText } from "./format.js";
import { LiveElement } from "./socket.js";

const KEPT_POINTS = 300;
// Readings come every second.
const STALE_SECONDS = 5;

// Script time in one frame. Layout and paint come on top.
const FRAME_MS = 8;

const undrawn = new Set();
const inSight = new WeakSet();
const sight = new IntersectionObserver(
  (changes) => {
    for (const { target, isIntersecting } of changes) {
      inSight[isIntersecting ? "add" : "delete"](target);
      target.drawSoon();
    }
  },
  { rootMargin: "50%" },
);

function drawSome() {
  const deadline = performance.now() + FRAME_MS;
  for (const card of undrawn) {
    if (performance.now() > deadline) return requestAnimationFrame(drawSome);
    undrawn.delete(card);
    card.draw();
  }
}

class LiveCard extends LiveElement {
  #series = new Map();
  #line = "";
  #newestReading = null;
  #heardAt = performance.now();
  #internals = this.attachInternals();

  receive({ type, series = {}, line = "", now }) {
    if (type === "snapshot") {
      this.#series.clear();
      this.#newestReading = null;
    }
    for (const [key, points] of Object.entries(series)) {
      const known = this.#series.get(key) ?? { time: [], value: [] };
      this.#series.set(key, {
        time: known.time.concat(points.time).slice(-KEPT_POINTS),
        value: known.value.concat(points.value.map(Number)).slice(-KEPT_POINTS),
      });
      if (key.startsWith("reading:")) this.#newestReading = Math.max(this.#newestReading, points.time.at(-1));
    }
    const ageSeconds = type === "snapshot" && this.#newestReading ? Math.max(0, now - this.#newestReading) : 0;
    this.#heardAt = performance.now() - 1000 * ageSeconds;
    this.#line = line;
    this.drawSoon();
  }

  drawSoon() {
    if (!undrawn.size) requestAnimationFrame(drawSome);
    undrawn.add(this);
  }

  connectedCallback() {
    super.connectedCallback();
    sight.observe(this);
  }

  disconnectedCallback() {
    super.disconnectedCallback();
    sight.unobserve(this);
  }

  showStaleness() {
    const silentSeconds = (performance.now() - this.#heardAt) / 1000;
    const isStale = this.#expectsData() && silentSeconds > STALE_SECONDS;
    this.#internals.states[isStale ? "add" : "delete"]("stale");
    setText(this.querySelector("[data-stale]"), isStale ? `No data for ${duration(silentSeconds)}` : "");
  }

  #expectsData() {
    return ["running", "lost", "online", "offline"].includes(this.getAttribute("state"));
  }

  draw() {
    for (const figure of this.querySelectorAll("[data-figure]")) setText(figure, this.#figure(figure.dataset));
    const isGrowing = this.#expectsData();
    for (const spark of inSight.has(this) ? this.querySelectorAll("[data-spark]") : []) {
      spark.innerHTML = sparkPaths(this.#series.get(spark.dataset.spark), spark.dataset, isGrowing);
    }
    for (const bar of this.querySelectorAll("[data-progress]")) {
      bar.value = this.#series.get(bar.dataset.progress)?.value.findLast(Number.isFinite) ?? 0;
    }
    for (const line of this.querySelectorAll("[data-line]")) setText(line, plain(this.#line));
    this.showStaleness();
  }

  /** A reading that is absent while others arrive is unavailable, which is not the same as 0. */
  #figure({ figure: key, format }) {
    const points = this.#series.get(key);
    const hasLapsed = !points || this.#newestReading - points.time.at(-1) > STALE_SECONDS;
    if (key.startsWith("reading:gpu/") && this.#newestReading && hasLapsed) return "Unavailable";
    return points ? formats[format](points.value.at(-1)) : "–";
  }
}

function sparkPaths(points, { top, fromZero, window: windowSeconds }, isGrowing) {
  if (!points) return "";
  // Without a window, points are evenly spaced: a quick loop logs many in one millisecond.
  if (!windowSeconds) points = { ...points, time: [...points.time.keys()] };
  const end = points.time.at(-1);
  const start = Math.max(points.time[0], windowSeconds ? end - windowSeconds : -Infinity);
  // Until the window has filled, the line grows from the left.
  const span = Math.max(end - start, isGrowing ? Math.min(Number(windowSeconds ?? 0), 60) : 0, 1e-3);
  const shown = points.time
    .map((time, index) => [time, points.value[index]])
    .filter(([time, value]) => time >= start && Number.isFinite(value));
  if (!shown.length) return "";
  const values = shown.map(([, value]) => value);
  const low = Math.min(...values, ...(fromZero === undefined ? [] : [0]));
  const high = Math.max(...values, top ? Number(top) : low + (Math.max(...values) - low) * 1.15);
  const x = (time) => (100 * (time - start) / span).toFixed(2);
  const y = (value) => (96 - 92 * ((value - low) / (high - low) || 0)).toFixed(1);
  const line = `M${shown.map(([time, value]) => `${x(time)} ${y(value)}`).join("L")}h0`;
  return `<path class="area" d="${line}V100H${x(shown[0][0])}Z"/><path class="line" d="${line}"/>`;
}

customElements.define("live-card", LiveCard);

const allCards = () => document.querySelectorAll("live-card");
document.addEventListener("pagechange", () => allCards().forEach((card) => card.drawSoon()));
setInterval(() => allCards().forEach((card) => card.showStaleness()), 1000);
