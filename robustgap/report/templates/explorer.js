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

function kendallTau(x, y, variant) {
  let score = 0, untiedX = 0, untiedY = 0;
  for (let i = 0; i < x.length; i++) {
    for (let j = 0; j < i; j++) {
      const a = (x[i] > x[j]) - (x[i] < x[j]), b = (y[i] > y[j]) - (y[i] < y[j]);
      score += a * b;
      untiedX += a * a;
      untiedY += b * b;
    }
  }
  if (!untiedX || !untiedY) return NaN;
  return score / (variant === "a" ? (x.length * (x.length - 1)) / 2 : Math.sqrt(untiedX * untiedY));
}

function explore(figure) {
  const data = JSON.parse(figure.querySelector("script").textContent);
  const part = (selector) => figure.querySelector(selector);
  const control = (role) => part(`[data-role=${role}]`);
  const svg = part("svg"), legend = part(".legend"), list = part("details");
  const hidden = new Set(history.state?.hidden); // "factor=level"
  const key = (factor, level) => `${factor.name}=${factor.levels[level]}`;
  const setting = (factor, i) => factor.levels[factor.of[i]];
  const coloring = () => data.colors[control("color")?.selectedIndex];
  const color = (level) => {
    const levels = coloring()?.levels.length ?? 1;
    if (levels <= data.palette.length) return data.palette[level].replace("#333333", "#777777");
    return `hsl(${260 - (260 * level) / (levels - 1)}, 65%, 50%)`;
  };
  let x, y, shown = [], points = [], cursor = -1;

  function update() {
    x = data.x[control("x").selectedIndex];
    y = data.y[control("y").selectedIndex];
    const all = [...x.keys()];
    const wanted = all.filter((i) => !data.colors.some((f) => hidden.has(key(f, f.of[i]))));
    const valued = wanted.filter((i) => x[i] !== null && y[i] !== null);
    shown = control("log").checked ? valued.filter((i) => x[i] > 0) : valued;
    const tau = kendallTau(...[x, y].map((v) => Float64Array.from(shown, (i) => v[i])), data.tau);
    const dropped = [
      [all.length - wanted.length, `Hidden by ${[...hidden].join(", ")}`],
      [wanted.length - valued.length, "Without a finite value on these axes"],
      [valued.length - shown.length, "Dropped by the log scale, because they are 0 or negative"],
    ];
    part(".status").textContent =
      `${shown.length} of ${all.length} models shown. ` +
      (isNaN(tau) ? "τ is undefined for them." : `For them, τ = ${tau.toFixed(2)}.`) +
      dropped.map(([count, why]) => (count ? ` ${why}: ${count}.` : "")).join("");
    control("reset").hidden = !hidden.size;
    for (const button of legend.children) {
      button.setAttribute("aria-pressed", !hidden.has(button.dataset.key));
    }
    part(".selected").textContent = "";
    remember({ hidden: [...hidden] });
    draw();
    drawList();
  }

  function draw() {
    // One unit is one pixel, so that the labels keep their size on a phone.
    const width = svg.clientWidth, height = Math.min(440, Math.max(320, width));
    const left = 60, right = width - 16, bottom = height - 50;
    svg.setAttribute("viewBox", `0 0 ${width} ${height}`);
    svg.replaceChildren();
    [points, cursor] = [[], -1];
    if (!shown.length) return;
    const across = axis(shown.map((i) => x[i]), left, right, control("log").checked);
    const up = axis(shown.map((i) => y[i]), bottom, 10, false);
    const label = (text, where) => add(svg, "text", { "text-anchor": "middle", ...where }, text);
    across.ticks.forEach((tick, n) => {
      const at = across.place(tick);
      add(svg, "line", { x1: at, x2: at, y1: 10, y2: bottom });
      if (width > 600 || n % 2 === 0) label(tickText(tick), { x: at, y: bottom + 18 });
    });
    for (const tick of up.ticks) {
      const at = up.place(tick);
      add(svg, "line", { x1: left, x2: right, y1: at, y2: at });
      label(tickText(tick), { x: left - 6, y: at + 4, "text-anchor": "end" });
    }
    add(svg, "path", { d: `M${left} 10V${bottom}H${right}` });
    label(control("x").value, { x: (left + right) / 2, y: height - 7 });
    label(control("y").value, { transform: `translate(14 ${bottom / 2}) rotate(-90)` });
    const r = shown.length > 3000 ? 1.8 : shown.length > 300 ? 3 : 4.5;
    points = shown.map((i) => ({ i, cx: across.place(x[i]), cy: up.place(y[i]) }));
    // The rows are sorted by factor. Shuffle many points, or the last level would hide the others.
    if (shown.length > 300) points.sort((a, b) => ((a.i * 0.618034) % 1) - ((b.i * 0.618034) % 1));
    for (const point of points) {
      const style = { r, fill: color(coloring()?.of[point.i] ?? 0), "fill-opacity": 0.7 };
      point.dot = add(svg, "circle", { cx: point.cx, cy: point.cy, ...style });
      add(point.dot, "title", {}, describe(point.i));
    }
    points.sort((a, b) => a.cx - b.cx || a.cy - b.cy);
  }

  function describe(i) {
    const [run, ...settings] = data.settings;
    const given = settings.filter((f) => setting(f, i)).map((f) => `${f.name}=${setting(f, i)}`);
    const values = `${control("x").value} ${x[i]}, ${control("y").value} ${y[i]}`;
    return `${setting(run, i)} ${given.join(" ")} (${values})`;
  }

  const distance = (a, b) => Math.hypot(a.cx - b.cx, a.cy - b.cy);

  function select(index) {
    cursor = index;
    const here = new Set(points.filter((p) => index >= 0 && distance(p, points[index]) <= 3));
    for (const point of points) point.dot.classList.toggle("chosen", here.has(point));
    part(".selected").textContent = [...here].map((point) => describe(point.i)).join("\n");
  }

  function drawList() {
    list.lastElementChild.replaceChildren();
    if (!list.open) return;
    const table = add(list.lastElementChild, "table", {});
    const head = add(add(table, "thead", {}), "tr", {}), body = add(table, "tbody", {});
    const title = (text, style) => add(add(head, "th", style), "button", { type: "button" }, text);
    for (const factor of data.settings) title(factor.name, {});
    for (const role of "xy") title(control(role).value, { class: "number" });
    for (const i of shown) {
      const row = add(body, "tr", {});
      for (const factor of data.settings) add(row, "td", {}, setting(factor, i));
      for (const value of [x[i], y[i]]) {
        add(row, "td", { class: "number", "data-value": value }, Number(value.toPrecision(5)));
      }
    }
  }

  function drawLegend() {
    legend.replaceChildren();
    coloring()?.levels.forEach((name, level) => {
      const button = add(legend, "button", { type: "button", "data-key": key(coloring(), level) });
      add(button, "i", { style: `background: ${color(level)}` });
      button.append(name || "does not apply");
      button.addEventListener("click", () => {
        if (!hidden.delete(button.dataset.key)) hidden.add(button.dataset.key);
        update();
      });
    });
  }

  svg.addEventListener("click", (event) => {
    const box = svg.getBoundingClientRect();
    const at = { cx: event.clientX - box.left, cy: event.clientY - box.top };
    const distances = points.map((point) => distance(point, at));
    const nearest = distances.reduce((a, b) => Math.min(a, b), 20); // a finger is that wide
    select(distances.indexOf(nearest));
  });
  svg.addEventListener("keydown", (event) => {
    const step = { ArrowRight: 1, ArrowUp: 1, ArrowLeft: -1, ArrowDown: -1 }[event.key];
    if (!step || !points.length) return;
    event.preventDefault();
    select(Math.max(0, Math.min(points.length - 1, cursor + step)));
  });
  control("reset").addEventListener("click", () => (hidden.clear(), update()));
  control("color")?.addEventListener("change", drawLegend);
  figure.addEventListener("change", update);
  list.addEventListener("toggle", drawList);
  addEventListener("resize", draw);
  drawLegend();
  update();
}

document.querySelectorAll(".explorer").forEach(explore);
