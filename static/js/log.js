// <live-log>: follows an attempt's output, and holds still while the reader has scrolled up.

import { write } from "./ansi.js";
import { LiveElement } from "./socket.js";

const KEPT_LINES = 2000;
// Laying out text costs by the character, and lines may be thousands long.
const KEPT_CHARS = 300_000;
const EARLIER_LINES = 1000;

class LiveLog extends LiveElement {
  #waiting = [];
  #openLines = [];
  #isPaused = false;
  #isDrawPending = false;
  #view = this.querySelector(".log-view");
  #lines = this.querySelector("[data-lines]");
  #earlier = this.querySelector("[data-earlier]");
  #follow = this.querySelector("[data-follow]");

  constructor() {
    super();
    this.#earlier.addEventListener("click", () => this.#showEarlier());
    this.#follow.addEventListener("click", () => this.#jumpToEnd());
    this.#view.addEventListener("scroll", () => (this.#follow.hidden = this.#isAtEnd() && !this.#isPaused));
  }

  receive({ lines = [], open_lines: openLines = [] }) {
    if (this.#isPaused) return;
    const last = this.#waiting.at(-1)?.line ?? this.#number(this.#lines.lastChild);
    const fresh = lines.filter(({ line }) => line > last);
    this.#waiting = newest(fresh[0]?.line > last + 1 ? fresh : this.#waiting.concat(fresh));
    this.#openLines = openLines;
    if (!this.#isDrawPending) requestAnimationFrame(() => this.#draw());
    this.#isDrawPending = true;
  }

  #draw() {
    this.#isDrawPending = false;
    const isFollowing = this.#isAtEnd();
    const lines = this.#waiting.splice(0);
    const hasGap = lines[0]?.line > this.#number(this.#lines.lastChild) + 1;
    if (!isFollowing && lines.length && (hasGap || this.#lines.childElementCount > 2 * KEPT_LINES)) {
      this.#isPaused = true;
      return;
    }
    if (hasGap) this.#lines.replaceChildren();
    this.#lines.append(...lines.map(lineElement));
    this.querySelector("[data-open]").replaceChildren(...this.#openLines.map(lineElement));
    if (isFollowing && lines.length) this.#trim();
    this.#earlier.hidden = this.#number(this.#lines.firstChild) <= 1;
    this.querySelector("[data-nothing]").hidden = this.#view.querySelector(".log-line") !== null;
    if (isFollowing) this.#view.scrollTop = this.#view.scrollHeight;
  }

  #trim() {
    const shown = [...this.#lines.children];
    const keep = newest(shown.map((element) => ({ text: element.textContent }))).length;
    for (const element of shown.slice(0, shown.length - keep)) element.remove();
  }

  async #showEarlier() {
    const first = this.#lines.firstChild;
    const query = `&before_line=${this.#number(first)}&count=${EARLIER_LINES}`;
    const response = await fetch(this.getAttribute("source") + query);
    const { results = [] } = await response.json();
    if (first !== this.#lines.firstChild) return;
    const fromEnd = this.#view.scrollHeight - this.#view.scrollTop;
    this.#lines.prepend(...newest(results).map(lineElement));
    this.#earlier.hidden = this.#number(this.#lines.firstChild) <= 1;
    this.#view.scrollTop = this.#view.scrollHeight - fromEnd;
  }

  #jumpToEnd() {
    this.#view.scrollTop = this.#view.scrollHeight;
    this.#follow.hidden = true;
    if (this.#isPaused) this.resubscribe();
    this.#isPaused = false;
  }

  #isAtEnd() {
    return this.#view.scrollHeight - this.#view.scrollTop - this.#view.clientHeight < 8;
  }

  #number(element) {
    return Number(element?.dataset.number || 0);
  }
}

/** As many of the last lines as the page can lay out without a stall. */
function newest(lines) {
  let chars = 0;
  const tooOld = lines.findLastIndex(({ text }) => (chars += text.length) > KEPT_CHARS);
  return lines.slice(Math.max(tooOld + 1, lines.length - KEPT_LINES));
}

function lineElement({ line = "", stream, text }) {
  const element = document.createElement("div");
  element.className = `log-line is-${stream}`;
  element.dataset.number = line;
  write(element, text);
  return element;
}

customElements.define("live-log", LiveLog);
