// Included in report.html. User-provided text is assigned only to textContent.
const SELECTION_COLOR = "#d6208f", BEST_COLOR = "#0b8043";
const panel = document.getElementById("selection");
const comparisonPlot = document.getElementById("comparison");
const highlightedPlots = new Set();
// A drag that zooms would capture the swipe that scrolls the page.
const dragmode = matchMedia("(any-pointer: coarse)").matches ? false : "zoom";
const plotConfig = {displaylogo: false, modeBarButtons: [["toImage", "zoom2d", "pan2d", "resetScale2d"]]};
if (!dragmode) plotConfig.displayModeBar = false;
let sweep, selectedTrial = null, sortOrder = null;

// Plotly's `responsive` option would also take the height from the container, which has none.
const resizeObserver = new ResizeObserver(entries => {
  for (const {target} of entries) {
    if (!target.clientWidth || !target.layout) continue;
    if (target === comparisonPlot) drawComparison();
    else if (target.clientWidth !== target.layout.width) Plotly.relayout(target, {width: target.clientWidth});
  }
});
resizeObserver.observe(comparisonPlot);

function makeHighlightTraces(traces) {
  return traces.flatMap(trace => {
    if (!trace.customdata?.includes(selectedTrial)) return [];
    const filterValues = values => values.filter((_, index) => trace.customdata[index] === selectedTrial);
    return [{
      x: filterValues(trace.x), y: filterValues(trace.y), xaxis: trace.xaxis, yaxis: trace.yaxis,
      name: "selection", showlegend: false, hoverinfo: "skip",
      mode: trace.line?.shape === "hv" ? "markers" : trace.mode, line: {color: SELECTION_COLOR, width: 3},
      marker: {color: SELECTION_COLOR, size: 15, symbol: "circle-open", line: {width: 3}},
    }];
  });
}

// Draws the figures whose highlight may have changed, or with `hasNewData` all of them.
function drawPlots(hasNewData) {
  for (const [id, {data, layout}] of Object.entries(sweep.figures)) {
    const plot = document.getElementById(id), highlights = makeHighlightTraces(data), isNew = !plot.data;
    if (highlightedPlots.delete(id) || highlights.length || hasNewData) {
      // The toolbar is in the right margin, where it covers no legend. `uirevision` preserves the user's zoom.
      const margin = {...layout.margin, r: dragmode ? 34 : layout.margin.r};
      const overrides = {width: plot.clientWidth, margin, dragmode, modebar: {orientation: "v"}, uirevision: id};
      Plotly.react(plot, [...data, ...highlights], {...structuredClone(layout), ...overrides}, plotConfig);
    }
    if (highlights.length) highlightedPlots.add(id);
    if (isNew) {
      plot.on("plotly_click", ({points}) => Number.isInteger(points[0].customdata) && selectTrial(points[0].customdata, plot));
      resizeObserver.observe(plot);
    }
  }
}

function renderSelection() {
  for (const row of document.querySelectorAll("#trials tbody tr")) row.ariaSelected = String(Number(row.dataset.trial) === selectedTrial);
  panel.hidden = selectedTrial === null;
  if (!panel.hidden) renderPanel();
}

// A trialNumber of null clears the selection. `source`, the clicked element, is scrolled clear of the panel.
function selectTrial(trialNumber, source) {
  selectedTrial = trialNumber;
  drawPlots(false);
  renderSelection();
  source?.scrollIntoView({block: "nearest"});
}

function formatValue(value) {
  const isFloat = !isNaN(parseFloat(value)) && !isNaN(value) && !Number.isInteger(Number(value));
  return isFloat ? String(Number(Number(value).toPrecision(4))) : value ?? "-";
}

function formatBestValue({curve}, lastEpoch) {
  const values = curve.filter(([epoch]) => epoch <= lastEpoch).map(([, value]) => value);
  return formatValue(values.reduce((best, value) => (value < best) === sweep.isMinimized ? value : best, values[0]));
}

function drawComparison() {
  const colors = new Map([[selectedTrial, SELECTION_COLOR], [sweep.bestTrial, BEST_COLOR]]);
  colors.delete(null);
  const traces = [...colors].reverse().map(([number, color]) => {
    const {curve} = sweep.trials[number];
    return {
      x: curve.map(([epoch]) => epoch), y: curve.map(([, value]) => value), mode: curve.length < 60 ? "lines+markers" : "lines",
      name: `trial ${number}` + (number === sweep.bestTrial ? " (best)" : ""), line: {color},
    };
  });
  const {xaxis, yaxis, font, legend} = structuredClone(sweep.figures.curves?.layout ?? {});
  const size = {width: comparisonPlot.clientWidth, height: comparisonPlot.clientHeight, margin: {l: 40, r: 8, t: 24, b: 24}};
  const layout = {xaxis: {...xaxis, dtick: undefined}, yaxis, font, legend, showlegend: true, dragmode: false, hovermode: "x", ...size};
  if (xaxis?.dtick) Object.assign(layout.xaxis, {dtick: xaxis.dtick, tickangle: 0});
  Plotly.react(comparisonPlot, traces, layout, {displayModeBar: false});
}

function renderPanel() {
  const trial = sweep.trials[selectedTrial];
  const isBest = selectedTrial === sweep.bestTrial;
  const bestTrial = isBest ? undefined : sweep.trials[sweep.bestTrial];
  const commonEpoch = bestTrial ? Math.min(trial.curve.at(-1)?.[0] ?? 0, bestTrial.curve.at(-1)[0]) : 0;
  const comparison = commonEpoch
    ? `Best ${sweep.metric} up to ${sweep.unit} ${commonEpoch}: ${formatBestValue(trial, commonEpoch)}, against the best trial's ${formatBestValue(bestTrial, commonEpoch)}. `
    : "";
  panel.querySelector("h2").textContent = `Trial ${selectedTrial}: ${trial.state}` + (isBest ? ", best trial" : "");
  panel.querySelector("#differences p").textContent = comparison + (trial.error ?? "");
  const logUrl = document.querySelector(`tr[data-trial="${selectedTrial}"] a`)?.href;
  if (logUrl) Object.assign(panel.querySelector("header a"), {href: logUrl, hidden: false});
  const names = Object.keys({...bestTrial?.params, ...trial.params});
  const rows = bestTrial
    ? [["differs in", `trial ${selectedTrial}`, "best trial"], [sweep.metric, formatValue(trial.score), formatValue(bestTrial.score)],
       ...names.filter(name => trial.params[name] !== bestTrial.params[name])
        .map(name => [name, formatValue(trial.params[name]), formatValue(bestTrial.params[name])])]
    : names.map(name => [name, formatValue(trial.params[name])]);
  const paramsTable = panel.querySelector("table");
  paramsTable.replaceChildren();
  for (const cells of rows) {
    const row = paramsTable.insertRow();
    for (const text of cells) row.insertCell().textContent = text;
  }
  drawComparison();
}

const compareValues = (a, b) => (typeof a).localeCompare(typeof b) || (typeof a === "number" ? a - b : a.localeCompare(b));

function sortRows() {
  const table = document.getElementById("trials"), headings = [...table.tHead.rows[0].cells];
  const columnIndex = headings.findIndex(heading => heading.textContent === sortOrder?.name);
  if (columnIndex < 0) return;
  for (const heading of headings) heading.ariaSort = null;
  headings[columnIndex].ariaSort = sortOrder.sign > 0 ? "ascending" : "descending";
  const rows = [...table.tBodies[0].rows].map(row => [getCellValue(row.cells[columnIndex]), row]);
  rows.sort(([a], [b]) => (a === "-") - (b === "-") || sortOrder.sign * compareValues(a, b));  // "-" sorts last in both orders
  table.tBodies[0].replaceChildren();
  table.tBodies[0].append(...rows.map(([, row]) => row));
}

function renderReport() {
  sweep = JSON.parse(document.getElementById("report-data").textContent);
  drawPlots(true);
  renderSelection();
  sortRows();
  applyFilter();
}

panel.querySelector("button").addEventListener("click", () => selectTrial(null));
// These listeners are on the document, since `sweep serve` replaces the content of <main>.
document.addEventListener("click", ({target}) => {
  const heading = target.closest("#trials th"), row = target.closest("#trials tbody tr");
  if (heading) {
    sortOrder = {name: heading.textContent, sign: heading.ariaSort === "ascending" ? -1 : 1};
    sortRows();
  } else if (row && !target.closest("a")) {
    selectTrial(Number(row.dataset.trial), row.cells[0]);
  }
});
document.addEventListener("keydown", ({key, target}) => {
  if (key === "Escape") selectTrial(null);
  if (key === "Enter" && target.matches("#trials tbody tr")) target.click();
});
document.addEventListener("input", applyFilter);
document.addEventListener("contentupdate", renderReport);
renderReport();
