// Keeps the page current: when the server says that something changed, fetch it again and morph it in place.
//
// data-keep:   the element is left alone (a form being filled in, a log being read).
// data-client: its attributes follow the server, while a script owns its content.

import { Idiomorph } from "../vendor/idiomorph.js";
import { subscribe } from "./socket.js";

const SHORTEST_PAUSE_MS = 200;
// Also notices an expired session, which the socket's refusal cannot tell from an outage.
const FALLBACK_MS = 30000;

export function keepCurrent(main) {
  const topics = main.dataset.topics?.split(" ").filter(Boolean) ?? [];
  if (!topics.length) return;
  let isOutdated = false;
  let isBusy = false;

  async function refresh() {
    if (!isOutdated || isBusy || document.hidden) return;
    isOutdated = false;
    isBusy = true;
    const started = performance.now();
    await fetchInto(main).catch(() => {}); // The socket reports outages.
    // A slow page is asked for less often.
    setTimeout(() => {
      isBusy = false;
      refresh();
    }, Math.max(SHORTEST_PAUSE_MS, 3 * (performance.now() - started)));
  }

  function outdate() {
    isOutdated = true;
    refresh();
  }

  for (const topic of topics) subscribe(topic, outdate);
  document.addEventListener("visibilitychange", refresh);
  setInterval(outdate, FALLBACK_MS);
}

async function fetchInto(main) {
  const response = await fetch(location.href);
  if (response.redirected || response.status === 404) return location.reload();
  if (!response.ok) return;
  const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
  Idiomorph.morph(main, fresh.querySelector("main"), { callbacks: { beforeNodeMorphed } });
  document.dispatchEvent(new Event("pagechange"));
}

function beforeNodeMorphed(shown, fresh) {
  if (!(shown instanceof Element)) return true;
  const both = (name) => shown.hasAttribute(name) && fresh.hasAttribute(name);
  if (both("data-keep")) return false;
  if (!both("data-client")) return true;
  for (const { name } of [...shown.attributes]) if (!fresh.hasAttribute(name)) shown.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
  return false;
}
