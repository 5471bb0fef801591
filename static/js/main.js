import "./card.js";
import "./controls.js";
import "./log.js";
import "./times.js";
import { keepCurrent } from "./page.js";

// uPlot is the largest script, and most pages have no chart.
function loadChartsIfShown() {
  if (document.querySelector("live-charts")) import("./charts.js");
}

document.addEventListener("pagechange", loadChartsIfShown);
loadChartsIfShown();
keepCurrent(document.querySelector("main"));
