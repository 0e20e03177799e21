"use strict";

const color = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const specs = new Map();

// A point of a long curve, or of a log with a row every few steps, must not pass for the value of one step.
function tooltips({ x, spans }, of) {
  const text = x.map((step, index) => {
    const [first, last] = spans?.[index] ?? [step, step];
    return first === last ? `step ${step}` : `${of} steps ${first} to ${last}`;
  });
  return { text, hovertemplate: "%{fullData.name}<br>%{text}: <b>%{y}</b><extra></extra>" };
}

// Bars that touch, and not areas: a tooltip finds the bar under the pointer, but only the nearest corner of an area.
function band(line) {
  const starts = line.spans.map(([first], index) => (index ? line.spans[index - 1][1] : first - 1));
  return {
    type: "bar",
    x: starts,
    y: line.y.map((value) => value || null),
    offset: 0.5,
    width: line.spans.map(([, last], index) => last - starts[index]),
    name: line.label,
    ...tooltips(line, line.of),
    textposition: "none",
    marker: { color: color(line.color) },
  };
}

function traces(line, spec) {
  if (spec.stacked) return [band(line)];
  const stroke = color(line.color);
  const isShort = line.x.length <= 12;
  const main = {
    x: line.x,
    y: line.y,
    name: line.label,
    ...tooltips(line, line.of),
    mode: isShort ? "lines+markers" : "lines",
    marker: { size: 5, symbol: line.dashed ? "circle-open" : "circle" },
    line: { color: stroke, width: line.dashed ? 1.5 : 2, dash: line.dashed ? "4px,3px" : "solid" },
  };
  if (line.abandoned) {
    return [{ ...main, opacity: 0.7, marker: { size: 3 }, line: { color: stroke, width: 2, dash: "2px,2px" } }];
  }
  if (!line.extremes) return [main];
  const faint = { ...line.extremes, ...tooltips(line.extremes, line.of), opacity: 0.3, line: { color: stroke, width: 1 } };
  return [{ ...main, ...faint }, main];
}

function upright(step, tone, dash) {
  return { type: "line", x0: step, x1: step, yref: "paper", y0: 0, y1: 1, line: { color: color(tone), width: 1.5, dash } };
}

function rollbackShapes({ began, found, to_step }) {
  const band = { type: "rect", x0: began, x1: found, yref: "paper", y0: 0, y1: 1, layer: "below", line: { width: 0 } };
  return [{ ...band, fillcolor: color("error"), opacity: 0.1 }, upright(to_step, "info", "solid")];
}

function rollbackLabels({ began, to_step }, lastStep) {
  const label = (x, text, tone, xanchor) => ({
    x, text, xanchor, yref: "paper", y: 1, yanchor: "bottom", showarrow: false, font: { color: color(tone) },
  });
  // They stand back to back, but never outside the chart.
  const at = Math.min(Math.max((began + to_step) / 2, 0.3 * lastStep), 0.7 * lastStep);
  return [label(at, `back to ${to_step}`, "info", "right"), label(at, `fell at ${began}`, "error", "left")];
}

function layout(spec) {
  const axis = { gridcolor: color("grid"), zeroline: false, automargin: true };
  const isShare = spec.scale === "share";
  const points = spec.lines.map((line) => line.extremes ?? line);
  const lastStep = Math.max(Number(document.body.dataset.lastStep), ...points.map(({ x }) => x.at(-1)));
  const isLarge = spec.scale === "linear" && points.some(({ y }) => y.some((value) => Math.abs(value) >= 1000));
  const margin = Math.max(lastStep * 0.02, spec.stacked ? 0.5 : 0.2);
  return {
    margin: { l: 42, r: 8, t: spec.rollbacks.length ? 20 : 6, b: 24 },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: color("muted") },
    showlegend: false,
    // On a touch screen a drag must scroll the page.
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
    barmode: "stack",
    bargap: 0,
    hovermode: "closest",
    hoverdistance: 60,
    hoverlabel: { bgcolor: color("card"), bordercolor: color("edge"), font: { color: color("ink") }, namelength: -1 },
    xaxis: { ...axis, showgrid: false, range: [0, lastStep + margin], ...(lastStep < 8 && { dtick: 1 }) },
    yaxis: {
      ...axis,
      fixedrange: true,
      nticks: 6,
      ticklabelstandoff: 4,
      exponentformat: isLarge ? "SI" : "e",
      hoverformat: isShare ? ".1%" : ".4~g",
      ...(spec.scale === "log" && { type: "log", minorloglabels: "complete" }),
      ...(isShare && { range: [-0.02, 1.02], tickformat: ".0%", dtick: 0.25 }),
    },
    shapes: [...spec.marks.map(([step, tone]) => upright(step, tone, "dot")), ...spec.rollbacks.flatMap(rollbackShapes)],
    annotations: spec.rollbacks.slice(-1).flatMap((latest) => rollbackLabels(latest, lastStep)),
  };
}

function draw(plot) {
  if (!specs.has(plot)) specs.set(plot, JSON.parse(plot.firstElementChild.textContent));
  const spec = specs.get(plot);
  const config = { displayModeBar: false, responsive: true, showTips: false, doubleClick: "reset" };
  Plotly.react(plot, spec.lines.flatMap((line) => traces(line, spec)), layout(spec), config);
}

// One task a chart, so that the verdict can be read while the rest is drawn.
const drawAll = (plots) => plots.forEach((plot) => setTimeout(draw, 0, plot));

drawAll(document.querySelectorAll(".plot:not(details .plot)"));
for (const part of document.querySelectorAll("details.part")) {
  const drawIfOpen = () => part.open && drawAll(part.querySelectorAll(".plot"));
  part.addEventListener("toggle", drawIfOpen);
  drawIfOpen();
}
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => drawAll([...specs.keys()]));
