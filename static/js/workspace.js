// Edits, arranges and saves the panels of the Runs page. They are kept in the URL, so Back undoes a change.

import { refreshPage } from "./page.js";

// The charts keep these in the URL without loading the page, so links and forms from the server lack them.
const VIEW = ["smoothing", "log", "axis", "zoom", "hidden"];
const NOT_FOR_SEARCH = ["panels", "charts", "chart_page", "column", "view", "layout", "smoothing", "log", "axis", "zoom"];
const LONGEST_LISTS = { metrics: 8, keys: 12 };

const charts = () => document.querySelector("[data-panels]");
const panels = () => JSON.parse(charts().dataset.panels);
const editor = () => document.getElementById("panel-editor");
const placeOf = (element) => Number(element.closest("[data-panel]").dataset.panel);
let chosen = null;

function show(changed) {
  const query = new URLSearchParams(location.search);
  for (const name of ["charts", "chart_page", "panels"]) query.delete(name);
  if (changed) query.set("panels", JSON.stringify(changed));
  location.assign(`?${query}`);
}

function move(from, to) {
  const all = panels();
  if (from !== to && all[to]) show(all.toSpliced(from, 1).toSpliced(to, 0, all[from]));
}

/** Return the chosen panel with its runs and the current view, so that the server can draw it alone. */
function standalone() {
  const [panel, search] = [panels()[chosen], new URLSearchParams(location.search)];
  for (const name of NOT_FOR_SEARCH) search.delete(name);
  const { axis, log, smoothing, zoom } = charts().view;
  const view = panel.type === "line" ? { x: axis, log: log || undefined, smoothing: smoothing || undefined, zoom: (!panel.x && zoom) || undefined } : {};
  return JSON.stringify({ ...view, ...panel, search: search.toString() });
}

const address = (format) => `${charts().dataset.download}?${new URLSearchParams({ panel: standalone(), format })}`;
const download = (href, name = "") => Object.assign(document.createElement("a"), { href, download: name }).click();

async function savePng() {
  const response = await fetch(address("svg"));
  if (!response.ok) return location.assign(response.url);
  const image = Object.assign(new Image(), { src: `data:image/svg+xml,${encodeURIComponent(await response.text())}` });
  await image.decode();
  const canvas = Object.assign(document.createElement("canvas"), { width: 3 * image.width, height: 3 * image.height });
  canvas.getContext("2d").drawImage(image, 0, 0, canvas.width, canvas.height);
  download(canvas.toDataURL(), `${response.headers.get("Content-Disposition").match(/"(.*)\.svg"/)[1]}.png`);
}

/** Show the fields of the chosen type, and one empty line at the end of each list. */
function layOutEditor() {
  const form = editor();
  for (const part of form.querySelectorAll("[data-types]")) part.hidden = !part.dataset.types.includes(form.elements.type.value);
  for (const list of form.querySelectorAll("[data-list]")) {
    const inputs = [...list.querySelectorAll("input")];
    for (const input of inputs) input.required = !list.hidden && input === inputs[0] && !inputs.some(({ value }) => value.trim());
    if (inputs.at(-1).value && inputs.length < LONGEST_LISTS[list.dataset.list]) list.append(Object.assign(inputs[0].cloneNode(), { value: "", placeholder: "" }));
  }
  form.elements.name.required = form.elements.type.value === "media";
}

function edit(panel) {
  const form = editor();
  for (const list of form.querySelectorAll("[data-list]")) {
    const [first, values] = [list.querySelector("input"), panel[list.dataset.list] ?? [""]];
    list.replaceChildren(list.firstElementChild, ...values.map((value) => Object.assign(first.cloneNode(), { value })));
  }
  for (const name of ["type", "title", "name", "x"]) form.elements[name].value = (panel[name] ?? "").replace(/^metrics\./, "");
  form.elements.log.checked = panel.log;
  layOutEditor();
  form.showPopover();
}

function edited() {
  const typed = new FormData(editor());
  const texts = (name) => typed.getAll(name).map((text) => text.trim()).filter(Boolean);
  const [[type], [x]] = [texts("type"), texts("x")];
  const own = {
    line: { metrics: texts("metrics"), x: !x || ["step", "elapsed"].includes(x) ? x : `metrics.${x}`, log: typed.has("log") || undefined },
    media: { name: typed.get("name") },
  };
  return { type, title: texts("title")[0], wide: panels()[chosen]?.wide ?? (type === "parallel" || undefined), ...(own[type] ?? { keys: texts("keys") }) };
}

const COMMANDS = {
  add() {
    chosen = null;
    edit({ type: "line" });
  },
  edit: () => edit(panels()[chosen]),
  reset: () => show(null),
  earlier: () => move(chosen, chosen - 1),
  later: () => move(chosen, chosen + 1),
  width: () => show(panels().with(chosen, { ...panels()[chosen], wide: !panels()[chosen].wide })),
  remove: () => show(panels().toSpliced(chosen, 1)),
  png: savePng,
  svg: () => download(address("svg")),
  csv: () => download(address("csv")),
  report() {
    const form = document.getElementById("add-to-report");
    form.elements.panel.value = standalone();
    form.showPopover();
  },
};

function openMenu(button) {
  chosen = placeOf(button);
  const [menu, { right, bottom }] = [document.getElementById("panel-menu"), button.getBoundingClientRect()];
  Object.assign(menu.style, { left: `${Math.max(8, right - 170)}px`, top: `${Math.max(8, Math.min(bottom, innerHeight - 300))}px` });
  for (const one of menu.querySelectorAll("[data-of-charts]")) one.hidden = ["media", "table"].includes(panels()[chosen].type);
}

function withView(query) {
  const current = new URLSearchParams(location.search);
  for (const name of VIEW) current.has(name) ? query.set(name, current.get(name)) : query.delete(name);
  return query;
}

document.addEventListener("click", ({ target }) => {
  const [opener, command, link] = ["[popovertarget=panel-menu]", "[data-command]", "main a[href*='?']"].map((selector) => target.closest(selector));
  if (opener) openMenu(opener);
  if (link?.pathname === location.pathname) link.search = withView(new URLSearchParams(link.search));
  if (command) {
    command.closest(":popover-open")?.hidePopover();
    COMMANDS[command.dataset.command]();
  }
  // Bars and parallel coordinates are drawn by the server.
  if (target.closest(".legend [data-run]") && panels().some(({ type }) => type !== "line")) refreshPage();
});
document.addEventListener("input", ({ target }) => target.form === editor() && layOutEditor());
document.addEventListener("submit", (event) => {
  for (const field of event.target.querySelectorAll("[data-current-query]")) field.value = location.search;
  if (event.target !== editor()) return;
  event.preventDefault();
  show(chosen === null ? [edited(), ...panels()] : panels().with(chosen, edited()));
});
document.addEventListener("formdata", ({ target, formData }) => target.matches("#filters, #columns") && withView(formData));
addEventListener("pageshow", ({ persisted }) => persisted && document.querySelectorAll(":popover-open").forEach((open) => open.hidePopover()));

let dragged = null;
document.addEventListener("dragstart", ({ target }) => (dragged = target.matches?.("[data-panel] > figcaption") ? placeOf(target) : null));
document.addEventListener("dragend", () => (dragged = null));
document.addEventListener("dragover", (event) => dragged !== null && event.target.closest("[data-panel]") && event.preventDefault());
document.addEventListener("drop", ({ target }) => dragged !== null && move(dragged, placeOf(target)));
