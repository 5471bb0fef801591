import "./card.js";
import "./controls.js";
import "./get-forms.js";
import "./times.js";
import { keepCurrent } from "./page.js";

// Each module is loaded only on pages that have a matching element.
const MODULES = {
  "live-charts": "./charts.js",
  "heat-map": "./heat-map.js",
  "live-log": "./log.js",
  "step-card": "./step-card.js",
  "step-media": "./media.js",
  "[data-panels]": "./workspace.js",
  "parallel-chart": "./parallel.js",
  "run-selection": "./selection.js",
  "[data-completes], [data-offers]": "./finder.js",
};

function loadWhatIsShown() {
  for (const [selector, module] of Object.entries(MODULES)) if (document.querySelector(selector)) import(module);
}

document.addEventListener("pagechange", loadWhatIsShown);
loadWhatIsShown();
keepCurrent(document.querySelector("main"));
