const LISTED = 300; // rows in the table of models; more would make it slow to open and to sort
const rounded = (value) => Number(value.toPrecision(5));

// In O(n log n): a Fenwick tree counts the earlier points that have a lower y.
function kendallTau(x, y, variant) {
  const n = x.length, pairs = (n * (n - 1)) / 2;
  const rank = new Map([...new Set(y)].sort((a, b) => a - b).map((value, at) => [value, at + 1]));
  const order = [...x.keys()].sort((a, b) => x[a] - x[b]), tree = new Uint32Array(rank.size + 1);
  const upTo = (r) => (r ? tree[r] + upTo(r - (r & -r)) : 0);
  let score = 0, added = 0;
  order.forEach((i, at) => {
    for (; added < at && x[order[added]] < x[i]; added++) {
      for (let r = rank.get(y[order[added]]); r < tree.length; r += r & -r) tree[r]++;
    }
    score += upTo(rank.get(y[i]) - 1) - (added - upTo(rank.get(y[i])));
  });
  const [untiedX, untiedY] = [x, y].map((values) => {
    const seen = new Map();
    return values.reduce((left, v) => left - seen.set(v, (seen.get(v) ?? -1) + 1).get(v), pairs);
  });
  if (!untiedX || !untiedY) return NaN;
  return score / (variant === "a" ? pairs : Math.sqrt(untiedX * untiedY));
}

// The points, first those farthest from the cloud by Mahalanobis distance.
function outliersFirst(points) {
  const mean = (value) => points.reduce((sum, p) => sum + value(p), 0) / points.length;
  const x0 = mean((p) => p.cx), y0 = mean((p) => p.cy);
  const xx = 1 + mean((p) => (p.cx - x0) ** 2), yy = 1 + mean((p) => (p.cy - y0) ** 2);
  const xy = mean((p) => (p.cx - x0) * (p.cy - y0));
  const far = ({ cx, cy }) => yy * (cx - x0) ** 2 - 2 * xy * (cx - x0) * (cy - y0) + xx * (cy - y0) ** 2;
  return [...points].sort((a, b) => far(b) - far(a));
}

function explore(figure) {
  const data = JSON.parse(figure.querySelector("script").textContent);
  const part = (selector) => figure.querySelector(selector);
  const control = (role) => part(`[data-role=${role}]`);
  const svg = part("svg"), legend = part(".legend"), list = part("details");
  const hidden = new Set(history.state?.hidden); // "factor=level"
  const key = (factor, level) => `${factor.name}=${factor.levels[level]}`;
  const setting = (factor, i) => factor.levels[factor.of[i]];
  const runOf = (i) => setting(data.settings[0], i);
  const coloring = () => data.colors[control("color")?.selectedIndex];
  let x, y, shown = [], points = [], chosen, sorted;

  function update() {
    x = data.x[control("x").selectedIndex];
    y = data.y[control("y").selectedIndex];
    const all = [...x.keys()];
    const wanted = all.filter((i) => !data.colors.some((f) => hidden.has(key(f, f.of[i]))));
    const valued = wanted.filter((i) => x[i] !== null && y[i] !== null);
    shown = control("log").checked ? valued.filter((i) => x[i] > 0) : valued;
    const tau = kendallTau(...[x, y].map((values) => shown.map((i) => values[i])), data.tau);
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
    remember({ hidden: [...hidden] });
    draw();
    drawList();
  }

  function draw() {
    const along = (values, role) => ({ values: shown.map((i) => values[i]), title: control(role).value });
    const height = Math.min(440, Math.max(320, svg.clientWidth));
    const [across, up] = drawAxes(svg, height, { ...along(x, "x"), log: control("log").checked }, along(y, "y"));
    const r = shown.length > 3000 ? 1.8 : shown.length > 300 ? 3 : 4.5, factor = coloring();
    points = shown.map((i) => ({ i, cx: across(x[i]), cy: up(y[i]) }));
    // The rows are sorted by factor. Shuffle many points, or the last level would hide the others.
    if (shown.length > 300) points.sort((a, b) => ((a.i * 0.618034) % 1) - ((b.i * 0.618034) % 1));
    const dots = add(svg, "g", { "fill-opacity": 0.7 });
    for (const { i, cx, cy } of points) {
      add(dots, "circle", { cx, cy, r, fill: factor?.palette[factor.of[i]] ?? data.ink });
    }
    add(svg, "g", { class: "marks" });
    mark(points.find((point) => point.i === chosen?.i));
  }

  function describe(i) {
    const given = data.settings.slice(1).filter((f) => setting(f, i));
    const values = `${control("x").value} ${rounded(x[i])}, ${control("y").value} ${rounded(y[i])}`;
    return `${runOf(i)} ${given.map((f) => `${f.name}=${setting(f, i)}`).join(" ")} (${values})`;
  }

  const distance = (a, b) => Math.hypot(a.cx - b.cx, a.cy - b.cy);

  // Rings and describes a point, the other checkpoints of its run, and the points that it covers.
  function mark(point) {
    chosen = point;
    const ofRun = points.filter((p) => point && runOf(p.i) === runOf(point.i));
    const covered = points.filter((p) => point && distance(p, point) <= 3);
    const marked = point ? [...new Set([point, ...ofRun, ...covered])] : [];
    const lines = marked.slice(0, 8).map((p) => describe(p.i));
    if (marked.length > 8) lines.push(`and ${marked.length - 8} more`);
    part(".selected").textContent = lines.join("\n");
    part(".marks").replaceChildren();
    for (const p of ofRun) {
      add(part(".marks"), "ellipse", { cx: p.cx, cy: p.cy, rx: 7, ry: 7, class: p === point ? "" : "other" });
    }
    control("curves").hidden = !point || !showCurves.has(runOf(point.i));
  }

  function select(point) {
    mark(point);
    if (point) showCurves.get(runOf(point.i))?.(false);
  }

  // The point `by` places after the chosen one. With none chosen, it starts from that end.
  function step(order, by) {
    const at = order.indexOf(chosen);
    return at < 0 ? order.at(by > 0 ? 0 : -1) : (order[at + by] ?? chosen);
  }

  // The header and the rows of the models on view, in the order of the list.
  function rows() {
    const header = [...data.settings.map((f) => f.name), control("x").value, control("y").value];
    const body = shown.map((i) => [...data.settings.map((f) => setting(f, i)), x[i], y[i]]);
    if (sorted) body.sort((a, b) => sorted.sign * compare(a[sorted.at], b[sorted.at]));
    return [header, ...body];
  }

  function drawList() {
    const box = list.querySelector(".fit");
    box.replaceChildren();
    if (!list.open) return;
    const [header, ...body] = rows(), table = add(box, "table", {});
    const style = (at) => (at < data.settings.length ? {} : { class: "number" });
    const head = add(add(table, "thead", {}), "tr", {}), tbody = add(table, "tbody", {});
    header.forEach((title, at) => {
      const cell = add(head, "th", style(at));
      if (sorted?.at === at) cell.setAttribute("aria-sort", sorted.sign > 0 ? "ascending" : "descending");
      add(cell, "button", { type: "button" }, title).addEventListener("click", () => {
        sorted = { at, sign: nextOrder(cell) };
        drawList();
        box.querySelectorAll("th button")[at].focus();
      });
    });
    for (const values of body.slice(0, LISTED)) {
      const row = add(tbody, "tr", {});
      values.forEach((v, at) => add(row, "td", style(at), v.toPrecision ? rounded(v) : v));
      linkRun(row.cells[0]);
    }
    const cut = `These are the first ${LISTED} of ${body.length} models. Sort to see others. The CSV has all.`;
    if (body.length > LISTED) add(box, "p", {}, cut);
    fitTables(list);
  }

  function drawLegend() {
    legend.replaceChildren();
    coloring()?.levels.forEach((name, level) => {
      const button = add(legend, "button", { type: "button", "data-key": key(coloring(), level) });
      add(button, "i", { style: `background: ${coloring().palette[level]}` });
      button.append(name || "does not apply");
      button.addEventListener("click", () => {
        if (!hidden.delete(button.dataset.key)) hidden.add(button.dataset.key);
        update();
      });
    });
  }

  function nearest(event) {
    const box = svg.getBoundingClientRect();
    const at = { cx: event.clientX - box.left, cy: event.clientY - box.top };
    const distances = points.map((point) => distance(point, at));
    return points[distances.indexOf(distances.reduce((a, b) => Math.min(a, b), 20))]; // a finger's width
  }

  svg.addEventListener("click", (event) => select(nearest(event)));
  svg.addEventListener("mousemove", (event) => {
    const point = nearest(event);
    svg.parentNode.title = point ? describe(point.i) : "";
  });
  svg.addEventListener("keydown", (event) => {
    const rightward = () => [...points].sort((a, b) => a.cx - b.cx || a.cy - b.cy);
    const upward = () => [...points].sort((a, b) => b.cy - a.cy || a.cx - b.cx);
    const target = {
      ArrowRight: () => step(rightward(), 1),
      ArrowLeft: () => step(rightward(), -1),
      ArrowUp: () => step(upward(), 1),
      ArrowDown: () => step(upward(), -1),
      Home: () => rightward()[0],
      End: () => rightward().at(-1),
      PageDown: () => upward()[0],
      PageUp: () => upward().at(-1),
    }[event.key];
    if (event.key === "Enter" && !control("curves").hidden) control("curves").click();
    else if (target) select(target());
    else return;
    event.preventDefault();
  });
  let outlier = -1;
  control("outlier").addEventListener("click", () => {
    const order = outliersFirst(points);
    outlier = order[outlier] === chosen ? (outlier + 1) % order.length : 0;
    select(order[outlier]);
  });
  control("curves").addEventListener("click", () => showCurves.get(runOf(chosen.i))(true));
  control("reset").addEventListener("click", () => (hidden.clear(), update()));
  control("color")?.addEventListener("change", drawLegend);
  onDownload(control("download"), () => csvText(rows()));
  figure.addEventListener("change", update);
  list.addEventListener("toggle", drawList);
  addEventListener("resize", draw);
  drawLegend();
  update();
}
