"use strict";

function sortBy(header) {
  const body = header.closest("table").tBodies[0];
  const numeric = header.classList.contains("number");
  const state = header.getAttribute("aria-sort");
  const descending = state ? state === "ascending" : numeric;
  for (const other of header.parentNode.children) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", descending ? "descending" : "ascending");
  const sign = descending ? -1 : 1;
  const rows = [...body.rows].sort((first, second) => {
    const a = first.cells[header.cellIndex], b = second.cells[header.cellIndex];
    if (!numeric) return sign * a.textContent.localeCompare(b.textContent, "en", { numeric: true });
    // Dashes stay last in both directions.
    if (!a.dataset.value || !b.dataset.value) return !a.dataset.value - !b.dataset.value;
    return sign * (a.dataset.value - b.dataset.value);
  });
  body.append(...rows);
}

function add(parent, tag, attributes, text) {
  const element = document.createElementNS(parent.namespaceURI, tag);
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  if (text !== undefined) element.textContent = text;
  return parent.appendChild(element);
}

// Maps values to pixels between `from` and `to`, and picks round ticks.
function axis(values, from, to, log) {
  const scaled = log ? values.map(Math.log10) : values;
  let low = scaled.reduce((a, b) => Math.min(a, b)), high = scaled.reduce((a, b) => Math.max(a, b));
  const margin = (high - low) * 0.04 || Math.abs(low) * 0.1 || 1;
  low -= margin;
  high += margin;
  const round = (start, end) => {
    const power = 10 ** Math.floor(Math.log10((end - start) / 7));
    const step = power * [1, 2, 5, 10].find((m) => (end - start) / (m * power) <= 7);
    const first = Math.ceil(start / step);
    return Array.from({ length: Math.floor(end / step) - first + 1 }, (_, i) => (first + i) * step);
  };
  let ticks = round(low, high);
  if (log && high - low > 2) ticks = ticks.filter(Number.isInteger).map((t) => 10 ** t);
  else if (log) ticks = round(10 ** low, 10 ** high);
  const place = (v) => from + (((log ? Math.log10(v) : v) - low) / (high - low)) * (to - from);
  return { ticks, place };
}

function tickText(value) {
  const short = Number(value.toPrecision(8)), size = Math.abs(short);
  return size >= 1e5 || (size > 0 && size < 1e-3) ? short.toExponential() : String(short);
}

function explore(figure) {
  const data = JSON.parse(figure.querySelector("script").textContent);
  const control = (role) => figure.querySelector(`[data-role=${role}]`);
  const svg = figure.querySelector("svg"), legend = figure.querySelector(".legend");
  const hidden = new Set();
  const coloring = () => data.colors[control("color")?.selectedIndex];
  const color = (level) => {
    const levels = coloring()?.levels.length ?? 1;
    if (levels <= data.palette.length) return data.palette[level];
    return `hsl(${260 - (260 * level) / (levels - 1)}, 65%, 45%)`;
  };

  function draw() {
    const x = data.x[control("x").selectedIndex], y = data.y[control("y").selectedIndex];
    const log = control("log").checked, levels = coloring()?.of;
    const shown = [...x.keys()].filter(
      (i) => x[i] !== null && y[i] !== null && (!log || x[i] > 0) && !hidden.has(levels?.[i]),
    );
    figure.querySelector(".status").textContent =
      `${shown.length} of ${x.length} models shown.` +
      (shown.length < x.length ? " The rest are hidden or have no value on these axes." : "");
    svg.replaceChildren();
    if (!shown.length) return;
    const across = axis(shown.map((i) => x[i]), 76, 860, log);
    const up = axis(shown.map((i) => y[i]), 390, 10, false);
    for (const tick of across.ticks) {
      const at = across.place(tick);
      add(svg, "line", { x1: at, x2: at, y1: 10, y2: 390, stroke: "#e8ebee" });
      add(svg, "text", { x: at, y: 408, "text-anchor": "middle" }, tickText(tick));
    }
    for (const tick of up.ticks) {
      const at = up.place(tick);
      add(svg, "line", { x1: 76, x2: 860, y1: at, y2: at, stroke: "#e8ebee" });
      add(svg, "text", { x: 70, y: at + 4, "text-anchor": "end" }, tickText(tick));
    }
    add(svg, "path", { d: "M76 10V390H860", fill: "none", stroke: "#4d5661" });
    add(svg, "text", { x: 468, y: 433, "text-anchor": "middle" }, control("x").value);
    const upright = { transform: "translate(14 200) rotate(-90)", "text-anchor": "middle" };
    add(svg, "text", upright, control("y").value);
    const r = shown.length > 3000 ? 1.8 : shown.length > 300 ? 3 : 4.5;
    // The rows are sorted by factor. Shuffle many points, or the last level would hide the others.
    if (shown.length > 300) shown.sort((a, b) => ((a * 0.618034) % 1) - ((b * 0.618034) % 1));
    for (const i of shown) {
      const style = { r, fill: color(levels?.[i] ?? 0), "fill-opacity": 0.7 };
      const dot = add(svg, "circle", { cx: across.place(x[i]), cy: up.place(y[i]), ...style });
      add(dot, "title", {}, `${data.names[i]}\n${x[i]}, ${y[i]}`);
    }
  }

  function drawLegend() {
    hidden.clear();
    legend.replaceChildren();
    coloring()?.levels.forEach((name, level) => {
      const button = add(legend, "button", { type: "button", "aria-pressed": true });
      add(button, "i", { style: `background: ${color(level)}` });
      button.append(name || "does not apply");
      button.addEventListener("click", () => {
        if (!hidden.delete(level)) hidden.add(level);
        button.setAttribute("aria-pressed", !hidden.has(level));
        draw();
      });
    });
  }

  control("color")?.addEventListener("change", drawLegend);
  figure.addEventListener("change", draw);
  drawLegend();
  draw();
}

for (const header of document.querySelectorAll("th")) {
  header.addEventListener("click", () => sortBy(header));
}
document.querySelectorAll(".explorer").forEach(explore);
