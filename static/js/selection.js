// <run-selection>: tracks which runs are ticked in the table.
//
// The selection is stored by run number for each browser tab and filter, so it survives paging, sorting and live
// updates. The checkboxes only display it.

import { setText } from "./format.js";
import { getJson } from "./page.js";

const COMPARED_RUNS = 100;
const BULK_RUNS = 10000;
const NAMED_RUNS = 100;
const LAYOUT_PARAMS = ["sort", "page", "column", "group", "layout", "view", "baseline", "panels", "charts", "chart_page", "smoothing", "log", "axis", "zoom", "hidden"];
const PREFIX = "selection?";

const boxes = () => [...document.querySelectorAll("[data-pick]")];
const entryOf = ({ value, dataset }) => [value, { title: dataset.name, rights: dataset.rights }];
const figure = (count) => count.toLocaleString("en-US");

function storageKey() {
  const query = new URLSearchParams(location.search);
  for (const name of LAYOUT_PARAMS) query.delete(name);
  query.sort();
  return PREFIX + query;
}

/** Storage may be full or forbidden. The selection then lasts as long as the page. */
function withStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}

function forgetAll() {
  withStorage((storage) => Object.keys(storage).forEach((key) => key.startsWith(PREFIX) && storage.removeItem(key)));
}

/** Return whether the user came from another page, in which case nothing should be selected. */
function isNewVisit() {
  const [{ type }] = performance.getEntriesByType("navigation");
  return type === "navigate" && document.referrer.split("?")[0] !== location.origin + location.pathname;
}

class RunSelection extends HTMLElement {
  // This maps a run's number to its title and the user's rights on it.
  #picked = new Map();
  #lastClicked = null;

  constructor() {
    super();
    if (isNewVisit()) forgetAll();
    this.#load();
    // The user may have ticked boxes before this script loaded. The browser never restores ticks itself.
    this.#pick(boxes().filter((box) => box.checked), true);
    document.addEventListener("click", (event) => this.isConnected && this.#onClick(event));
    document.addEventListener("pagechange", () => this.#show());
    addEventListener("pageshow", ({ persisted }) => {
      if (!persisted) return;
      for (const dialog of this.querySelectorAll(":popover-open")) dialog.hidePopover();
      this.#load();
      this.#show();
    });
    this.addEventListener("submit", forgetAll);
    this.#save();
    this.#show();
  }

  #load() {
    this.#picked = new Map(withStorage((storage) => JSON.parse(storage.getItem(storageKey()))) ?? []);
  }

  #save() {
    withStorage((storage) => {
      // Remove the old selection first, in case the new one is too large to store.
      storage.removeItem(storageKey());
      if (this.#picked.size) storage.setItem(storageKey(), JSON.stringify([...this.#picked]));
    });
  }

  async #onClick({ target, shiftKey }) {
    if (target.matches("[data-pick]")) {
      const all = boxes();
      const ends = [all.indexOf(target), all.findIndex((box) => box.value === this.#lastClicked)];
      this.#pick(shiftKey && ends[1] >= 0 ? all.slice(Math.min(...ends), Math.max(...ends) + 1) : [target], target.checked);
      this.#lastClicked = target.value;
    } else if (target.id === "pick-page") {
      this.#pick(boxes(), target.checked);
    } else if (target.closest("[data-none]")) {
      this.#picked.clear();
    } else if (target.closest("[data-all]")) {
      // An action that was begun meanwhile would apply to the old selection, or name it and apply to the new one.
      this.inert = true;
      const { numbers, runs } = (await getJson(this.getAttribute("numbers")).finally(() => (this.inert = false))) ?? {};
      if (numbers) this.#picked = new Map(numbers.map((number, index) => [String(number), runs[index]]));
    } else {
      return;
    }
    this.#save();
    this.#show();
  }

  #pick(some, isPicked) {
    for (const box of some) isPicked ? this.#picked.set(...entryOf(box)) : this.#picked.delete(box.value);
  }

  #show() {
    if (!this.isConnected) return;
    const { size } = this.#picked;
    const all = boxes();
    for (const box of all) box.checked = this.#picked.has(box.value);
    // A run may have been renamed.
    this.#pick(all.filter((box) => box.checked), true);
    const page = document.getElementById("pick-page");
    page.checked = all.every((box) => box.checked);
    page.indeterminate = !page.checked && all.some((box) => box.checked);

    const form = this.querySelector("form");
    form.hidden = size === 0;
    form.elements.runs.value = [...this.#picked.keys()].join();
    const elsewhere = size - new Set(all.filter((box) => box.checked).map((box) => box.value)).size;
    setText(this.querySelector("[data-count]"), `${figure(size)} selected${elsewhere ? `, ${figure(elsewhere)} not on this page` : ""}`);
    const count = Number(this.getAttribute("count"));
    const offer = this.querySelector("[data-all]");
    offer.hidden = size >= Math.min(count, BULK_RUNS);
    setText(offer, `Select ${count > BULK_RUNS ? "the first" : "all"} ${figure(Math.min(count, BULK_RUNS))}`);
    const compare = this.querySelector("[data-compare]");
    compare.href = `${compare.dataset.compare}?runs=${[...this.#picked.keys()].slice(0, COMPARED_RUNS).join()}`;
    setText(compare, size > COMPARED_RUNS ? `Compare the first ${COMPARED_RUNS}` : "Compare");
    this.#showActions();
  }

  #showActions() {
    const { size } = this.#picked;
    const runs = [...this.#picked];
    for (const button of this.querySelectorAll("[data-needs]")) button.hidden = !runs.some(([, { rights }]) => rights.includes(button.dataset.needs));
    for (const words of this.querySelectorAll("[data-runs]")) setText(words, `${figure(size)} run${size === 1 ? "" : "s"}`);
    const names = runs.slice(0, NAMED_RUNS).map(([number, { title }]) => `#${number} ${title}`);
    if (size > NAMED_RUNS) names.push(`and ${figure(size - NAMED_RUNS)} more`);
    for (const list of this.querySelectorAll("[data-names]")) {
      if (list.textContent !== names.join("")) list.replaceChildren(...names.map((textContent) => Object.assign(document.createElement("li"), { textContent })));
    }
  }
}

customElements.define("run-selection", RunSelection);
