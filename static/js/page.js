// Keeps the page current. When the server announces a change, the page is fetched again and morphed in place.
//
// data-keep:   the element is left alone (a form being filled in, a log being read).
// data-keep-open: a popover is left alone while it is open.
// data-client: its attributes follow the server, while a script owns its content.

import { Idiomorph } from "../vendor/idiomorph.js";
import { TopicSet } from "./socket.js";

const MIN_PAUSE_MS = 200;
// Metrics change constantly, so they refresh the page less often, to keep a table readable.
const METRICS_PAUSE_MS = 2000;
// The periodic refresh also detects an expired session, which on the socket looks like an outage.
const FALLBACK_MS = 30000;
// While the socket works, only figures that depend on the clock go stale, so just one fallback in this many runs.
const QUIET_FALLBACKS = 10;
const SLICE_MS = 15;

// Deleting a run makes its page a 404. The reload for that must not interrupt the form's own response.
let isLeaving = false;
document.addEventListener("submit", ({ target }) => (isLeaving ||= target.method === "post"));
addEventListener("pageshow", () => (isLeaving = false));

export function keepCurrent(main) {
  if (!main?.dataset.topics?.trim()) return;
  let isOutdated = false;
  let isBusy = false;
  let metricsTimer = null;

  async function refresh() {
    if (!isOutdated || isBusy || document.hidden) return;
    isOutdated = false;
    isBusy = true;
    const started = performance.now();
    await fetchInto(main).catch(() => {}); // The socket reports outages.
    topics.set(main.dataset.topics);
    // A slow page is refreshed less often.
    setTimeout(() => {
      isBusy = false;
      refresh();
    }, Math.max(MIN_PAUSE_MS, 3 * (performance.now() - started)));
  }

  function invalidate() {
    clearTimeout(metricsTimer);
    metricsTimer = null;
    isOutdated = true;
    refresh();
  }

  const topics = new TopicSet(({ topic }) => {
    if (topic.startsWith("metrics/")) metricsTimer ??= setTimeout(invalidate, METRICS_PAUSE_MS);
    else invalidate();
  });
  topics.set(main.dataset.topics);
  document.addEventListener("visibilitychange", refresh);
  document.addEventListener("outdated", invalidate);
  let fallbacks = 0;
  setInterval(() => (++fallbacks % QUIET_FALLBACKS === 0 || !document.getElementById("offline").hidden) && invalidate(), FALLBACK_MS);
}

export function refreshPage() {
  document.dispatchEvent(new Event("outdated"));
}

/** Store part of the view in the page's URL, so that the URL restores it. Falsy values are left out. */
export function saveInUrl(values) {
  const url = new URL(location.href);
  for (const [name, value] of Object.entries(values)) value ? url.searchParams.set(name, value) : url.searchParams.delete(name);
  history.replaceState(null, "", url);
}

export function readFromUrl(name) {
  return new URLSearchParams(location.search).get(name);
}

/** Fetch JSON. Return null if the server refuses or cannot be reached; the socket reports outages. */
export async function getJson(source, query = {}) {
  const url = new URL(source, location.href);
  for (const [name, value] of Object.entries(query)) {
    if (Array.isArray(value)) for (const item of value) url.searchParams.append(name, item);
    else if (value != null && value !== "") url.searchParams.set(name, value);
  }
  try {
    const response = await fetch(url);
    return response.ok ? await response.json() : null;
  } catch {
    return null;
  }
}

async function fetchInto(main) {
  const response = await fetch(location.href);
  if (isLeaving) return;
  if (response.redirected || response.status === 404) return location.reload();
  if (!response.ok) return;
  const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
  // After an upgrade the server has other scripts, and no longer serves those that this page would load.
  const [ours, theirs] = [document, fresh].map((one) => one.querySelector("script[type=module]")?.getAttribute("src"));
  if (ours !== theirs) return location.reload();
  await morph(main, fresh.querySelector("main"));
  document.dispatchEvent(new Event("pagechange"));
}

/** Morph the page. Cards are morphed one by one, with pauses, so that many cards do not delay a click. */
async function morph(main, freshMain) {
  const parts = [[main, freshMain]];
  let pauseAt = 0;
  for (const [part, freshPart] of parts) {
    if (performance.now() > pauseAt) {
      await new Promise((resolve) => setTimeout(resolve));
      pauseAt = performance.now() + SLICE_MS;
    }
    const deferCards = (shown, fresh) => {
      if (shown === part || shown.localName !== "live-card") return beforeNodeMorphed(shown, fresh);
      parts.push([shown, fresh]);
      return false;
    };
    Idiomorph.morph(part, freshPart, { callbacks: { beforeNodeMorphed: deferCards } });
  }
}

function beforeNodeMorphed(shown, fresh) {
  if (!(shown instanceof Element)) return true;
  const both = (name) => shown.hasAttribute(name) && fresh.hasAttribute(name);
  if (both("data-keep") || (both("data-keep-open") && shown.matches(":popover-open"))) return false;
  if (!both("data-client")) return true;
  for (const { name } of [...shown.attributes]) if (!fresh.hasAttribute(name)) shown.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
  return false;
}
