// <step-media>: shows what runs have logged under one name, with a step slider. At the last step it follows new records.

import { Idiomorph } from "../vendor/idiomorph.js";
import { formats, setText } from "./format.js";
import { readFromUrl, saveInUrl } from "./page.js";

const RETRY_MS = 3000;

class StepMedia extends HTMLElement {
  static observedAttributes = ["version"];
  #slider = this.querySelector("input");
  #key = `step.${this.getAttribute("name")}`;
  // This is the chosen step or place on the slider. It is empty while the slider follows the newest record.
  #choice = /^-?\d{1,15}$/.test(readFromUrl(this.#key)) ? { step: readFromUrl(this.#key) } : {};
  #isVisible = false;
  #isOutdated = true;
  #isLoading = false;
  #observer = new IntersectionObserver((entries) => {
    this.#isVisible = entries.at(-1).isIntersecting;
    this.#load();
  }, { rootMargin: "300px" });

  constructor() {
    super();
    this.#slider.addEventListener("input", () => {
      this.#choice = this.#slider.value === this.#slider.max ? {} : { index: this.#slider.value };
      this.#invalidate();
    });
    // A small image is scaled up with sharp pixels instead of being blurred.
    this.addEventListener("load", ({ target }) => target.naturalWidth < target.clientWidth / 2 && target.classList.add("is-small"), true);
  }

  connectedCallback() {
    this.#observer.observe(this);
  }

  disconnectedCallback() {
    this.#observer.disconnect();
  }

  attributeChangedCallback() {
    this.#invalidate();
  }

  #invalidate() {
    this.#isOutdated = true;
    this.#load();
  }

  async #load() {
    if (!this.#isOutdated || !this.#isVisible || this.#isLoading || !this.isConnected) return;
    [this.#isOutdated, this.#isLoading] = [false, true];
    const query = new URLSearchParams({ name: this.getAttribute("name"), kind: this.getAttribute("kind"), ...this.#choice });
    const response = await fetch(`${this.getAttribute("source")}&${query}`).catch(() => null);
    const html = response?.ok && !response.redirected && (await response.text().catch(() => null));
    this.#isLoading = false;
    if (html) {
      this.#show(html);
      this.#load();
    } else {
      setText(this.querySelector("output"), "Trying again…");
      setTimeout(() => this.#invalidate(), RETRY_MS);
    }
  }

  #show(html) {
    // Morphing leaves a clip that has not changed playing.
    Idiomorph.morph(this.lastElementChild, html.trim(), { callbacks: { beforeAttributeUpdated: (name, node) => name !== "class" || node.localName !== "img" } });
    const { count, index, step, repeat } = this.lastElementChild.dataset;
    const words = Number(count) ? `step ${formats.number(Number(step))}${Number(repeat) ? ` (${Number(repeat) + 1})` : ""}` : "";
    setText(this.querySelector("output"), words);
    if (this.#isOutdated) return;
    Object.assign(this.#slider, { max: Math.max(0, count - 1), value: index, disabled: count < 2, ariaValueText: words });
    saveInUrl({ [this.#key]: Object.keys(this.#choice).length ? step : null });
  }
}

customElements.define("step-media", StepMedia);
