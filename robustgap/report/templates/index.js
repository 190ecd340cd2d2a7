"use strict";

const collator = new Intl.Collator("en", { numeric: true });
const compare = (a, b) => (typeof a === "number" ? a - b : collator.compare(a, b));

// 1 for ascending, and -1 for descending, in which numbers start.
function nextOrder(header) {
  const order = header.getAttribute("aria-sort");
  return (order ? order === "ascending" : header.classList.contains("number")) ? -1 : 1;
}

function sortBy(header) {
  const body = header.closest("table").tBodies[0], sign = nextOrder(header);
  for (const other of header.parentNode.children) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", sign < 0 ? "descending" : "ascending");
  const rows = [...body.rows];
  rows.forEach((row, at) => (row.dataset.at ??= at));
  rows.sort((first, second) => {
    const a = first.cells[header.cellIndex], b = second.cells[header.cellIndex];
    if (!header.classList.contains("number")) return sign * compare(a.textContent, b.textContent);
    // Dashes stay last in both directions.
    if (!a.dataset.value || !b.dataset.value) return !a.dataset.value - !b.dataset.value;
    const size = "absolute" in header.dataset ? Math.abs : Number;
    return sign * (size(a.dataset.value) - size(b.dataset.value));
  });
  body.append(...rows);
}

// A table that is too wide wraps its numbers. If that is not enough, each row becomes a card.
function fitTables(root) {
  let wide = [...root.querySelectorAll(".fit > table")].filter((t) => !t.closest("details:not([open])"));
  for (const table of wide) table.className = "";
  for (const style of ["wrapped", "cards"]) {
    wide = wide.filter((table) => table.offsetWidth > table.parentNode.clientWidth + 1);
    for (const table of wide) table.className = style;
  }
  for (const table of wide) {
    const titles = [...table.tHead.rows[0].cells].map((cell) => cell.textContent);
    for (const cell of table.querySelectorAll("td")) cell.dataset.title = titles[cell.cellIndex];
  }
}

function add(parent, tag, attributes, text) {
  const element = document.createElementNS(parent.namespaceURI, tag);
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  if (text !== undefined) element.textContent = text;
  return parent.appendChild(element);
}

// The page keeps its own state, because a browser restores menus only after the script has run.
const state = { ...history.state };

function remember(changes) {
  history.replaceState(Object.assign(state, changes), "");
}

function restore(control) {
  const role = control.dataset.role, saved = state[role];
  const property = control.type === "checkbox" ? "checked" : "value";
  const exists = control.options ? [...control.options].some((o) => o.value === saved) : saved;
  if (exists) control[property] = saved;
  control.addEventListener("change", () => remember({ [role]: control[property] }));
}

function pickTable(menu) {
  const show = () => {
    const tables = menu.closest(".choice").querySelectorAll("figure");
    tables.forEach((table, at) => (table.hidden = at !== menu.selectedIndex));
    fitTables(tables[menu.selectedIndex]);
  };
  menu.addEventListener("change", show);
  show();
}

// Links the first mention of a term in each text to the glossary, and a “heading” to its section.
function linkTerms() {
  const links = new Map();
  for (const term of document.querySelectorAll("dt")) {
    const title = term.nextElementSibling.textContent;
    links.set(term.textContent, { className: "term", href: `#${term.id}`, title });
  }
  for (const heading of document.querySelectorAll("h2")) {
    links.set(`“${heading.textContent}”`, { href: `#${heading.parentNode.id}` });
  }
  const names = [...links.keys()].sort((a, b) => b.length - a.length);
  const any = names.map((name) => name.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"));
  const pattern = new RegExp(`(?<![\\p{L}\\p{N}_])(${any.join("|")})(?![\\p{L}\\p{N}_])`, "u");
  for (const element of document.querySelectorAll("main p, figcaption, td:not(.number)")) {
    const text = element.firstChild, seen = new Set();
    if (text?.nodeType !== Node.TEXT_NODE || !pattern.test(text.data)) continue;
    const parts = text.data.split(pattern).map((piece, n) => {
      if (n % 2 === 0 || seen.has(piece)) return piece;
      seen.add(piece);
      return Object.assign(document.createElement("a"), links.get(piece), { textContent: piece });
    });
    text.replaceWith(...parts);
  }
}

function start() {
  document.addEventListener("click", (event) => {
    const header = event.target.closest(".table th");
    if (header) sortBy(header);
    event.target.closest(".picture")?.classList.toggle("enlarged");
  });
  document.addEventListener("toggle", (event) => fitTables(event.target), true);
  addEventListener("resize", () => fitTables(document));
  addEventListener("hashchange", () => remember({}));
  document.querySelectorAll(".table td:first-child").forEach(linkRun);
  document.querySelectorAll(".table .files a").forEach(followSorting);
  linkTerms();
  document.querySelectorAll("[data-role=pick]").forEach(pickTable);
  document.querySelectorAll(".explorer").forEach(explore);
  fitTables(document);
}

document.querySelectorAll("select, input").forEach(restore);
