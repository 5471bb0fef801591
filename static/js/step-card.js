// <step-card>: a Metaflow card in a sandboxed frame. in-card.js is its other end.

import { LiveElement } from "./socket.js";

// A card's page has a megabyte of script, so it is loaded only when it comes near.
const nearness = new IntersectionObserver((entries) => entries.forEach(({ target, isIntersecting }) => target.approach(isIntersecting)), { rootMargin: "600px" });

class StepCard extends LiveElement {
  #version = 0;
  #loadedVersion = 0;
  #update = "";
  #isNear = false;

  connectedCallback() {
    super.connectedCallback();
    nearness.observe(this);
  }

  disconnectedCallback() {
    super.disconnectedCallback();
    nearness.unobserve(this);
  }

  receive({ version, update }) {
    this.#version = version;
    this.#update = update;
    this.#load();
    for (const frame of this.children) this.#hand(frame);
  }

  approach(isNear) {
    this.#isNear = isNear;
    this.#load();
  }

  /** The card's own script can send these too, so nothing but a height is taken from them. */
  hear(frame, { height, isNew }) {
    if (Number.isFinite(height)) frame.style.height = `${Math.max(0, height)}px`;
    if (isNew) this.#hand(frame);
    if (!frame.matches(".is-loading")) return;
    while (frame.previousElementSibling) frame.previousElementSibling.remove();
    frame.classList.remove("is-loading");
    this.#load();
  }

  /** A new page loads unseen beside the old one, so that the card never blinks. */
  #load() {
    if (!this.#isNear || this.#version === this.#loadedVersion || this.querySelector(".is-loading")) return;
    this.#loadedVersion = this.#version;
    const frame = document.createElement("iframe");
    Object.assign(frame, { className: "is-loading", title: this.getAttribute("label"), sandbox: "allow-scripts" });
    frame.src = `${this.getAttribute("source")}?version=${this.#version}`;
    // A page that breaks our script is shown all the same.
    frame.onload = () => setTimeout(() => frame.matches(".is-loading") && this.hear(frame, {}), 1000);
    this.append(frame);
  }

  #hand(frame) {
    if (this.#update) frame.contentWindow?.postMessage(this.#update, "*");
  }
}

customElements.define("step-card", StepCard);

addEventListener("message", ({ source, data }) => {
  const frame = [...document.querySelectorAll("step-card > iframe")].find((one) => one.contentWindow === source);
  frame?.parentElement.hear(frame, Object(data));
});
