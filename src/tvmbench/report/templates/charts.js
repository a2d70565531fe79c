// Renders charts with Vega-Lite. Series differ in shape as well as in colour.

const COLOURS = ["#1f83d6", "#e07b00", "#b569b0", "#2a9d8f", "#8a8a8a", "#c9a400"];
const SHAPES = { circle: "●", square: "■", "triangle-up": "▲", diamond: "◆", "triangle-down": "▼", cross: "✚" };
// Series with a fixed style in all charts, as indices into COLOURS and SHAPES.
const STYLES = { stock: [0, 0], tuned: [1, 1], dlight: [2, 2], faster: [0, 4], slower: [1, 2], inconclusive: [5, 3], same: [4, 0] };
const GRID_COLOUR = "#8884";
const THEME = {
  background: null,
  font: "system-ui, sans-serif",
  view: { stroke: null },
  axis: {
    labelColor: "currentColor", labelFontSize: 12, title: null, labelOverlap: true, labelSeparation: 6,
    gridColor: GRID_COLOUR, domainColor: GRID_COLOUR, tickColor: GRID_COLOUR,
  },
};
const formatNumber = (number) => String(Number(number.toPrecision(3)));
const FORMATS = {
  seconds(value) {
    const [scale, unit] = [[1, "s"], [1e3, "ms"], [1e6, "us"]].find(([factor]) => value * factor >= 0.9995) ?? [1e9, "ns"];
    return value ? `${formatNumber(value * scale)} ${unit}` : "0";
  },
  ratio: (value) => `${Number(value.toPrecision(4))}x`,
  count: (value) => value.toLocaleString("en"),
};

// Return the encoding of an axis for `values`. Wide ranges are logarithmic, and counts have integer ticks.
function makeAxis(field, unit, values, fromZero) {
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const axis = { labelExpr: `formatValue(datum.value, '${unit}')`, tickCount: 4 };
  if (unit === "count") {
    const step = Math.max(1, 10 ** Math.floor(Math.log10(high || 1)) / (high > 40 ? 2 : 1));
    const ticks = Array.from({ length: Math.ceil(high / step) + 1 }, (_, index) => index * step);
    return { field, type: "quantitative", scale: { domain: [0, Math.max(ticks.at(-1), 1)] }, axis: { ...axis, values: ticks } };
  }
  const domain = unit === "ratio" ? [Math.min(low, 0.99), Math.max(high, 1.01)] : [low, high];
  if (domain[1] / domain[0] < (unit === "ratio" ? 3 : 20)) {
    return { field, type: "quantitative", scale: fromZero ? { domain: [0, high * 1.05] } : { domain, padding: 10 }, axis };
  }
  const steps = domain[1] / domain[0] > 50 ? [1] : [1, 2, 5];
  const ticks = Array.from({ length: 14 }, (_, power) => steps.map((step) => Number(`${step}e${power - 9}`))).flat();
  const visibleTicks = ticks.filter((tick) => tick >= domain[0] && tick <= domain[1]);
  return { field, type: "quantitative", scale: { type: "log", domain, nice: false, padding: 10 }, axis: { ...axis, values: visibleTicks } };
}

const makeLiteralEncoding = (field) => ({ field, type: "nominal", scale: null });
const makeDotLayer = (size, encoding) => ({
  mark: { type: "point", size, opacity: 1, strokeWidth: 1.3, aria: false },
  encoding: {
    ...encoding, fill: makeLiteralEncoding("colour"), stroke: makeLiteralEncoding("colour"), shape: makeLiteralEncoding("shape"),
    fillOpacity: { condition: { test: "datum.hollow", value: 0 }, value: 0.8 },
  },
});
const makeSelectionLayer = (encoding) => ({
  transform: [{ filter: "datum.index === selectedIndex" }],
  mark: { type: "point", size: 260, stroke: "currentColor", strokeWidth: 1.5, opacity: 1, aria: false },
  encoding,
});
const makeUnitRatioLayer = (channel, axis) => ({
  data: { values: [{ [axis.field]: 1 }] }, mark: { type: "rule", color: "currentColor", opacity: 0.5, aria: false }, encoding: { [channel]: axis },
});
const listBounds = (points) => points.flatMap((point) => [point.low, point.high]);
const getStyle = (colour, shape = colour) => ({ colour: COLOURS[colour % COLOURS.length], shape: Object.keys(SHAPES)[shape % COLOURS.length] });

function parsePoints(data) {
  const series = [...new Set(data.points.map((point) => point[1]))];
  // In "tuned, 4 threads", the schedule gives the colour and the threads give the shape.
  const suffixes = [...new Set(series.map((name) => name.split(", ")[1]))];
  function getSeriesStyle(name) {
    const [prefix, suffix] = name.split(", ");
    return STYLES[prefix] ? getStyle(STYLES[prefix][0], STYLES[prefix][1] + suffixes.indexOf(suffix)) : getStyle(series.indexOf(name));
  }
  return data.points.map(([row, name, text, hollow, id, value, low, high]) =>
    ({ row, series: name, text, hollow, id, value, low, high, ...getSeriesStyle(name) }));
}

// Each builder returns a chart's points, its height and its Vega-Lite layers.
const CHART_BUILDERS = {
  rows(data) {
    const points = parsePoints(data);
    const rows = new Set(points.map((point) => point.row));
    const laneCount = points.every((point) => point.series === point.row) ? 1 : new Set(points.map((point) => point.series)).size;
    const x = makeAxis("value", data.unit, listBounds(points), data.unit === "seconds" && laneCount + rows.size > 3);
    const position = {
      y: { field: "row", type: "nominal", sort: [...rows], axis: { labelLimit: 150, labelOverlap: false, grid: true, ticks: false, labelPadding: 5 } },
      ...(laneCount > 1 && { yOffset: { field: "series", type: "nominal", sort: null } }),
    };
    const intervalLayer = { mark: { type: "rule", size: 2, aria: false }, encoding: { ...position, x: { ...x, field: "low" }, x2: { field: "high" }, color: makeLiteralEncoding("colour") } };
    const layer = [...(data.unit === "ratio" ? [makeUnitRatioLayer("x", x)] : []), intervalLayer, makeDotLayer(points.length > 60 ? 26 : 50, { ...position, x }), makeSelectionLayer({ ...position, x })];
    return { points, layer, height: rows.size * Math.max(8 * laneCount + 4, 22) };
  },

  ranked(data) {
    const points = parsePoints(data);
    const x = { field: "index", type: "quantitative", axis: null, scale: { domain: [-1, points.length], nice: false } };
    const y = makeAxis("value", data.unit, points.map((point) => point.value).flatMap((value) => [value / 1.03, value * 1.03]));
    const intervalLayer = { mark: { type: "rule", size: 2, clip: true, aria: false }, encoding: { x, y: { ...y, field: "low" }, y2: { field: "high" }, color: makeLiteralEncoding("colour") } };
    return { points, height: 230, layer: [makeUnitRatioLayer("y", y), intervalLayer, makeDotLayer(points.length > 60 ? 14 : 45, { x, y }), makeSelectionLayer({ x, y })] };
  },

  history({ unit, values, steps, scale = 1, unpaired = [], notes = {} }) {
    const commits = JSON.parse(document.getElementById("commits").dataset.values);
    const points = values.flatMap((value, commitIndex) => {
      const [name, url, date] = commits[commitIndex];
      const text = [`${name}${date && !name.includes(date) ? ` of ${date}` : ""}: ${FORMATS[unit](value / scale)}`, notes[commitIndex]];
      const style = steps.includes(commitIndex) ? { colour: COLOURS[1], shape: "diamond" } : getStyle(0);
      return value === null ? [] : { commitIndex, url, value: value / scale, hollow: unpaired.includes(commitIndex), step: steps.includes(commitIndex), text: text.filter(Boolean).join(", "), ...style };
    });
    const labelInterval = Math.ceil(commits.length / 4);
    const x = {
      field: "commitIndex", type: "quantitative", scale: { domain: [0, Math.max(commits.length - 1, 1)], nice: false, padding: 12 },
      axis: { values: commits.map((_, commitIndex) => commitIndex).filter((commitIndex) => commitIndex % labelInterval === 0), labelExpr: "names[datum.value]", grid: false, labelFlush: true },
    };
    const y = makeAxis("value", unit, points.map((point) => point.value), unit === "seconds");
    const stepFilter = [{ filter: "datum.step" }];
    const layer = [
      { mark: { type: "line", size: 1.5, color: COLOURS[0], interpolate: unpaired.length ? "linear" : "step-after", aria: false }, encoding: { x, y } },
      makeDotLayer(commits.length > 60 ? 8 : 40, { x, y }),
      ...(steps.length ? [
        { transform: stepFilter, mark: { type: "rule", color: COLOURS[1], strokeDash: [4, 3], aria: false }, encoding: { x } },
        { transform: stepFilter, ...makeDotLayer(130, { x, y }) },
      ] : []),
      makeSelectionLayer({ x, y }),
    ];
    return { points, layer, height: 150, names: commits.map(([name, , date]) => date ?? name) };
  },
};

function createLegend(points) {
  const series = new Map(points.filter((point) => point.series && point.series !== point.row).map((point) => [point.series, point]));
  const entries = [...series].map(([name, { colour, shape }]) => createElement("li", {}, createElement("i", { style: `color: ${colour}` }, SHAPES[shape]), ` ${name}`));
  return createElement("ul", { className: "legend" }, ...entries);
}

// Let the mouse, a tap or the arrow keys select a point, whose description then appears in `readout`.
function enableSelection(chart, view, points, readout) {
  let selectedIndex = -1;
  function selectPoint(index) {
    const { id, url, text } = points[(selectedIndex = index)];
    const link = id ? createElement("a", { href: buildHash({ case: id }) }, id) : url && createElement("a", { href: url, rel: "noreferrer" }, "commit");
    readout.replaceChildren(...(link ? [link, " "] : []), text);
    view.signal("selectedIndex", index).run();
  }
  for (const type of ["pointerover", "click"]) {
    view.addEventListener(type, (_, item) => item?.datum?.index >= 0 && selectPoint(item.datum.index));
  }
  chart.addEventListener("keydown", (event) => {
    const step = { ArrowRight: 1, ArrowDown: 1, ArrowLeft: -1, ArrowUp: -1 }[event.key];
    if (!step) return;
    event.preventDefault();
    selectPoint(Math.min(Math.max(selectedIndex + step, 0), points.length - 1));
  });
}

let libraryPromise;

// Decompress the library on first use, so that it does not delay the first paint.
async function loadLibrary() {
  const compressed = Uint8Array.from(atob(document.getElementById("chart-library").textContent), (character) => character.charCodeAt(0));
  const source = await new Response(new Blob([compressed]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
  new Function(`"use strict";${source}`)();
}

const expressionFunctions = { formatValue: (value, unit) => FORMATS[unit](value) };
const embeds = new Map();

async function drawVisibleCharts(root) {
  const pending = [...root.querySelectorAll(".chart:not([tabindex], details:not([open]) *)")].map((chart) => {
    const { points, names = [], ...layout } = CHART_BUILDERS[chart.dataset.kind](JSON.parse(chart.dataset.values));
    const readout = createElement("output", {}, "Hover over a dot, tap it, or use the arrow keys.");
    // Reserve the height before rendering, to avoid a layout shift.
    Object.assign(chart, { tabIndex: 0, role: "group", ariaLabel: chart.previousElementSibling.textContent, style: `height: ${layout.height + 32}px` });
    chart.after(createLegend(points), readout);
    const params = [{ name: "selectedIndex", value: -1 }, { name: "names", value: names }];
    const sizing = { width: "container", autosize: { type: "fit-x", contains: "padding" } };
    return { chart, points, readout, specification: { data: { values: points.map((point, index) => ({ ...point, index })) }, params, ...layout, ...sizing } };
  });
  for (const { chart, points, readout, specification } of pending) {
    await (libraryPromise ??= loadLibrary());
    if (!chart.isConnected) continue;
    // A chart in a hidden view has zero width. Wait until the view is visible again.
    if (!chart.clientWidth) await new Promise((resolve) => new ResizeObserver(() => chart.clientWidth && resolve()).observe(chart));
    const embed = await vegaEmbed(chart, specification, { config: THEME, renderer: "svg", actions: false, tooltip: false, expressionFunctions });
    embeds.set(chart, embed);
    enableSelection(chart, embed.view, points, readout);
  }
}

function discardCharts(root) {
  for (const [chart, embed] of embeds) {
    if (root.contains(chart) && embeds.delete(chart)) embed.finalize();
  }
}
