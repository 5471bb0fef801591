// <parallel-chart>: dragging along an axis keeps the runs that pass through that range, and a click clears it.

const MIN_DRAG = 3;

class ParallelChart extends HTMLElement {
  // This maps an axis's number to the top and bottom of its brush.
  #brushes = new Map();
  #drag = null;

  constructor() {
    super();
    this.addEventListener("pointerdown", (event) => {
      const axis = this.#axes().indexOf(event.target);
      if (axis < 0) return;
      event.preventDefault();
      event.target.setPointerCapture(event.pointerId);
      this.#drag = { axis, start: this.#heightAt(event) };
      this.#brush(event);
    });
    this.addEventListener("pointermove", (event) => this.#drag && this.#brush(event));
    for (const type of ["pointerup", "pointercancel"]) this.addEventListener(type, () => (this.#drag = null));
    document.addEventListener("pagechange", () => this.isConnected && this.#brushes.size && this.#show());
  }

  #axes() {
    return [...this.querySelectorAll("[data-axis]")];
  }

  #heightAt({ clientX, clientY }) {
    return new DOMPoint(clientX, clientY).matrixTransform(this.querySelector("svg").getScreenCTM().inverse()).y;
  }

  #brush(event) {
    const { axis, start } = this.#drag;
    const end = this.#heightAt(event);
    if (Math.abs(end - start) < MIN_DRAG) this.#brushes.delete(axis);
    else this.#brushes.set(axis, [Math.min(start, end), Math.max(start, end)]);
    this.#show();
  }

  #show() {
    for (const old of this.querySelectorAll(".brush, .brushed")) old.remove();
    const axes = this.#axes();
    for (const [axis, [top, bottom]] of this.#brushes) {
      const brush = axes[axis].parentNode.appendChild(axes[axis].cloneNode());
      brush.removeAttribute("data-axis");
      for (const [name, value] of Object.entries({ class: "brush", y: top, height: bottom - top })) brush.setAttribute(name, value);
    }
    const kept = new Set();
    for (const line of this.querySelectorAll("[data-line]")) {
      const passes = [...this.#brushes].every(([axis, [top, bottom]]) => top <= line.points[axis].y && line.points[axis].y <= bottom);
      line.classList.toggle("is-faded", !passes);
      if (passes) kept.add(line.dataset.line);
    }
    for (const box of document.querySelectorAll("[data-pick]")) box.closest("tr").classList.toggle("is-faded", this.#brushes.size > 0 && !kept.has(box.value));
    if (this.#brushes.size) this.append(this.#summary([...kept]));
  }

  #summary(numbers) {
    const summary = Object.assign(document.createElement("p"), { className: "hint brushed", textContent: `${numbers.length} in range. ` });
    // A shared report has no navigation, and its reader no account. A longer list would not fit a filter.
    if (numbers.length && numbers.length <= 400 && document.querySelector(".sidebar")) {
      const query = new URLSearchParams(location.pathname === this.getAttribute("runs") ? location.search : "");
      query.set("filter", `number in (${numbers})`);
      query.delete("page");
      summary.append(Object.assign(document.createElement("a"), { href: `${this.getAttribute("runs")}?${query}`, textContent: "Show only these" }));
    }
    return summary;
  }
}

customElements.define("parallel-chart", ParallelChart);
