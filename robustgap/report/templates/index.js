"use strict";

function sortBy(header) {
  const body = header.closest("table").tBodies[0];
  const numeric = header.classList.contains("number");
  const order = header.getAttribute("aria-sort");
  const descending = order ? order === "ascending" : numeric;
  for (const other of header.parentNode.children) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", descending ? "descending" : "ascending");
  const sign = descending ? -1 : 1;
  const rows = [...body.rows].sort((first, second) => {
    const a = first.cells[header.cellIndex], b = second.cells[header.cellIndex];
    if (!numeric) return sign * a.textContent.localeCompare(b.textContent, "en", { numeric: true });
    // Dashes stay last in both directions.
    if (!a.dataset.value || !b.dataset.value) return !a.dataset.value - !b.dataset.value;
    const size = "absolute" in header.dataset ? Math.abs : Number;
    return sign * (size(a.dataset.value) - size(b.dataset.value));
  });
  body.append(...rows);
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

function pickRows(menu) {
  const show = () => {
    for (const row of menu.closest("figure").querySelectorAll("tbody tr")) {
      row.hidden = row.cells[0].textContent !== menu.value;
    }
  };
  menu.addEventListener("change", show);
  show();
}

// Links the first mention of a term in each text to its entry in the glossary.
function linkTerms() {
  const entries = new Map([...document.querySelectorAll("dt")].map((dt) => [dt.textContent, dt]));
  if (!entries.size) return;
  const names = [...entries.keys()].sort((a, b) => b.length - a.length);
  const any = names.map((name) => name.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"));
  const pattern = new RegExp(`(?<![\\p{L}\\p{N}_])(${any.join("|")})(?![\\p{L}\\p{N}_])`, "u");
  for (const element of document.querySelectorAll("main p, figcaption, td:not(.number)")) {
    const text = element.firstChild, seen = new Set();
    if (text?.nodeType !== Node.TEXT_NODE) continue;
    const parts = text.data.split(pattern).map((piece, n) => {
      if (n % 2 === 0 || seen.has(piece)) return piece;
      seen.add(piece);
      const entry = entries.get(piece), title = entry.nextElementSibling.textContent;
      const link = { className: "term", href: `#${entry.id}`, title, textContent: piece };
      return Object.assign(document.createElement("a"), link);
    });
    text.replaceWith(...parts);
  }
}

document.addEventListener("click", (event) => {
  const header = event.target.closest("th");
  if (header) sortBy(header);
});
addEventListener("hashchange", () => remember({}));
document.querySelectorAll("select, input").forEach(restore);
document.querySelectorAll("[data-role=pick]").forEach(pickRows);
linkTerms();
