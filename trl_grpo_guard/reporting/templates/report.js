"use strict";

const color = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const specs = new Map();

function traces(line, spec) {
  const stroke = color(line.color);
  const isShort = line.x.length <= 12;
  const main = {
    x: line.x,
    y: line.y,
    name: line.label,
    mode: isShort ? "lines+markers" : "lines",
    marker: { size: 5, symbol: line.dashed ? "circle-open" : "circle" },
    line: { color: stroke, width: line.dashed ? 1.5 : 2, dash: line.dashed ? "4px,3px" : "solid" },
  };
  if (line.abandoned) {
    return [{ ...main, opacity: 0.7, marker: { size: 3 }, line: { color: stroke, width: 2, dash: "2px,2px" } }];
  }
  if (spec.stacked && line.x.length > 1) {
    return [{ ...main, mode: "lines", stackgroup: "all", fillcolor: `${stroke}cc`, line: { color: stroke, width: 0 } }];
  }
  if (!line.extremes) return [main];
  const faint = { ...line.extremes, mode: "lines", opacity: 0.3, line: { color: stroke, width: 1 }, hoverinfo: "skip" };
  return [faint, main];
}

function layout(spec) {
  const axis = { gridcolor: color("grid"), zeroline: false, automargin: true };
  const isShare = spec.scale === "share";
  const points = spec.lines.map((line) => line.extremes ?? line);
  const lastStep = Math.max(Number(document.body.dataset.lastStep), ...points.map(({ x }) => x.at(-1)));
  const isLarge = spec.scale === "linear" && points.some(({ y }) => y.some((value) => Math.abs(value) >= 1000));
  const margin = Math.max(lastStep * 0.02, 0.2);
  return {
    margin: { l: 42, r: 8, t: 6, b: 24 },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: color("muted") },
    showlegend: false,
    // On a touch screen a drag must scroll the page.
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
    hovermode: spec.lines.length > 12 ? "closest" : "x unified",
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
    shapes: spec.marks.map(([step, severity]) => ({
      type: "line", x0: step, x1: step, yref: "paper", y0: 0, y1: 1,
      line: { color: color(severity), width: 1.5, dash: "dot" },
    })),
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

drawAll(document.querySelectorAll("#curves .plot"));
document.getElementById("rest")?.addEventListener("toggle", ({ target }) => {
  if (target.open) drawAll(target.querySelectorAll(".plot"));
});
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => drawAll([...specs.keys()]));
