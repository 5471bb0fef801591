// <run-selection>: the runs ticked in the table, which stay ticked while rows come and go.

import { setText } from "./format.js";
import { getJson } from "./page.js";

const COMPARED_RUNS = 100;
const BULK_RUNS = 10000;
const boxes = () => [...document.querySelectorAll("[data-pick]")];

class RunSelection extends HTMLElement {
  // The user may have been quicker than this script.
  #picked = new Set(boxes().filter((box) => box.checked).map((box) => box.value));
  #lastClicked = null;

  constructor() {
    super();
    document.addEventListener("click", (event) => this.#onClick(event));
    document.addEventListener("pagechange", () => this.#show());
    this.#show();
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
      for (const number of (await getJson(this.getAttribute("numbers")))?.numbers ?? []) this.#picked.add(String(number));
    } else {
      return;
    }
    this.#show();
  }

  #pick(some, isPicked) {
    for (const { value } of some) this.#picked[isPicked ? "add" : "delete"](value);
  }

  #show() {
    if (!this.isConnected) return;
    const { size } = this.#picked;
    const all = boxes();
    for (const box of all) box.checked = this.#picked.has(box.value);
    const page = document.getElementById("pick-page");
    page.checked = all.every((box) => box.checked);
    page.indeterminate = !page.checked && all.some((box) => box.checked);

    const form = this.querySelector("form");
    form.hidden = size === 0;
    form.elements.runs.value = [...this.#picked].join();
    setText(this.querySelector("[data-count]"), `${size.toLocaleString("en-US")} selected`);
    for (const words of this.querySelectorAll("[data-runs]")) setText(words, `${size.toLocaleString("en-US")} run${size === 1 ? "" : "s"}`);
    const count = Number(this.getAttribute("count"));
    const offer = this.querySelector("[data-all]");
    offer.hidden = size >= Math.min(count, BULK_RUNS);
    setText(offer, `Select ${count > BULK_RUNS ? "the first" : "all"} ${Math.min(count, BULK_RUNS).toLocaleString("en-US")}`);
    const compare = this.querySelector("[data-compare]");
    compare.href = `${compare.dataset.compare}?runs=${[...this.#picked].slice(0, COMPARED_RUNS).join()}`;
    setText(compare, size > COMPARED_RUNS ? `Compare the first ${COMPARED_RUNS}` : "Compare");
  }
}

customElements.define("run-selection", RunSelection);
