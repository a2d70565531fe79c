// Routes between the overview and the case pages. The URL fragment holds all view state:
// the filters, the sort order and the open case.

const INITIAL_CASE_COUNT = 40;
const NAVIGATION_KEYS = ["case", "show", "defect", "at"];
const TITLE = document.title;
const form = getById("filters");
const article = document.querySelector("#case article");
const casePages = new Map([...document.querySelectorAll("template[data-case]")].map((page) => [page.dataset.case, page]));
const expandedCases = new Set();
const getState = () => new URLSearchParams(location.hash.slice(1));
const filterOptions = {};

for (const name of FILTERS) {
  filterOptions[name] = [...new Set(cases.flatMap((entry) => entry.rows.map((row) => row.filterValues[name])))].sort(compareNatural);
  form.elements[name].append(...filterOptions[name].map((value) => new Option(value)));
}
form.elements.target.parentElement.hidden = filterOptions.target.length < 2;

// Return the current fragment without NAVIGATION_KEYS, and with `updates` applied. An empty value removes its key.
function buildHash(updates) {
  const state = getState();
  for (const key of NAVIGATION_KEYS) state.delete(key);
  for (const [key, value] of Object.entries(updates)) {
    if (value) state.set(key, value);
    else state.delete(key);
  }
  return `#${state}`;
}

let isTyping = false;

// Each update adds a history entry, except that consecutive keystrokes in the search box share one.
function updateState(updates) {
  history[isTyping && "find" in updates ? "replaceState" : "pushState"](null, "", buildHash(updates));
  isTyping = "find" in updates;
  showTable(getState());
}

// Show an alert if `state` names a case or filter value that the report lacks. Return whether it does.
function reportUnknownValues(state) {
  const unknownKeys = FILTERS.filter((name) => state.get(name) && !filterOptions[name].includes(state.get(name)));
  if (state.get("case") && !casePages.has(state.get("case"))) unknownKeys.push("case");
  const descriptions = unknownKeys.map((key) => `${key} "${state.get(key)}"`);
  getById("message").textContent = `This report has no ${descriptions.join(", and no ")}.`;
  getById("message").hidden = !descriptions.length;
  return descriptions.length > 0;
}

function showTable(state) {
  reportUnknownValues(state);
  const matches = selectRows(state);
  const visible = state.get("all") ? matches : matches.slice(0, INITIAL_CASE_COUNT);
  table.tBodies[0].replaceChildren(...visible.flatMap((rows) => createCaseRows(rows, expandedCases.has(rows[0].id))));
  const noun = matches.length === 1 ? "case" : "cases";
  getById("count").textContent = matches.length ? `Showing ${visible.length} of ${matches.length} matching ${noun}.` : "No case matches.";
  getById("show-all").hidden = visible.length === matches.length;
  const matchingIds = new Set(matches.map(([row]) => row.id));
  for (const row of document.querySelectorAll(".stacked tr[data-case]")) row.hidden = !matchingIds.has(row.dataset.case);
  for (const field of form.elements) {
    if (field.value !== (state.get(field.name) ?? "")) field.value = state.get(field.name) ?? "";
  }
  // Add the filters and sort order to internal links, so that a copied link preserves them.
  for (const link of document.querySelectorAll(":is(nav, .items, .stacked) a[href^='#']")) {
    const target = new URLSearchParams(link.hash.slice(1));
    link.href = buildHash(Object.fromEntries(NAVIGATION_KEYS.map((key) => [key, target.get(key)])));
  }
}

// The scroll position and focused link to restore on return to the overview.
let overviewPosition = { top: 0, href: null };

// Fill in the case page, with the selected defect, or the selected variant's notes, row and card, at the top.
function populateCasePage(state) {
  const [caseId, variantId] = [state.get("case"), state.get("show")];
  const hasVariant = (element) => element.dataset.variants.split(" ").includes(variantId);
  const createList = (items) => items.length && createElement("ol", { className: "items" }, ...items.map((item) => item.cloneNode(true)));
  const notes = [...document.querySelectorAll("#notes li")].filter((note) => note.dataset.case === caseId);
  const cards = [...article.querySelectorAll(".card")];
  const card = cards.find(hasVariant);
  const defect = [...article.querySelectorAll(".defect")].find((element) => element.dataset.defect === state.get("defect"));
  const variantTable = createVariantTable(caseId, variantId);
  const row = variantTable.querySelector("[aria-current]");
  const selectedRowTable = row && createElement("table", { className: "variants" }, variantTable.tHead.cloneNode(true), createElement("tbody", {}, row.cloneNode(true)));
  article.querySelector(".selected").append(...[defect?.cloneNode(true), createList(notes.filter(hasVariant)), selectedRowTable, card].filter(Boolean));
  article.querySelector(".case-variants").append(...[getById("glossary").cloneNode(true), variantTable, createList(notes.filter((note) => !hasVariant(note)))].filter(Boolean));
  article.querySelector("#glossary").removeAttribute("id");
  if (card ?? cards[0]) (card ?? cards[0]).open = true;
}

function showCase(state) {
  if (!getById("overview").hidden) overviewPosition = { top: scrollY, href: document.activeElement.getAttribute("href") };
  reportUnknownValues(state);
  article.replaceChildren(casePages.get(state.get("case")).content.cloneNode(true));
  populateCasePage(state);
  document.title = `${state.get("case")}: ${TITLE}`;
  getById("back").href = buildHash({});
  getById("overview").hidden = true;
  getById("case").hidden = false;
  article.querySelector("h2").focus();
  scrollTo(0, 0);
  drawVisibleCharts(article);
}

function scrollToSection(name) {
  const section = [...document.querySelectorAll("[data-section]")].find((element) => element.dataset.section === name);
  section?.scrollIntoView();
  section?.querySelector("h2").focus({ preventScroll: true });
}

function renderView(isInitialLoad) {
  const state = getState();
  isTyping = false;
  discardCharts(article);
  if (casePages.has(state.get("case"))) return showCase(state);
  const isReturning = getById("overview").hidden;
  article.replaceChildren();
  document.title = TITLE;
  getById("overview").hidden = false;
  getById("case").hidden = true;
  showTable(state);
  drawVisibleCharts(getById("overview"));
  if (state.get("at")) {
    scrollToSection(state.get("at"));
  } else if (isReturning) {
    [...getById("overview").querySelectorAll("a")].findLast((link) => link.getAttribute("href") === overviewPosition.href)?.focus();
    scrollTo(0, overviewPosition.top);
  } else if (isInitialLoad && state.size && !reportUnknownValues(state)) {
    scrollToSection("cases");
  }
}

form.addEventListener("input", ({ target }) => updateState({ [target.name]: target.value }));
form.addEventListener("submit", (event) => event.preventDefault());
getById("show-all").addEventListener("click", () => {
  updateState({ all: "1" });
  table.querySelectorAll("tr.case a")[INITIAL_CASE_COUNT].focus();
});
for (const header of headers) {
  header.addEventListener("click", () =>
    updateState({ sort: header.dataset.key, down: header.ariaSort === "ascending" ? "1" : null }));
}
table.tBodies[0].addEventListener("click", ({ target: { dataset: { case: caseId } } }) => {
  if (caseId === undefined) return;
  if (!expandedCases.delete(caseId)) expandedCases.add(caseId);
  showTable(getState());
  [...table.querySelectorAll(".toggle")].find((toggle) => toggle.dataset.case === caseId).focus();
});
article.addEventListener("toggle", () => drawVisibleCharts(article), true);
addEventListener("hashchange", () => renderView(false));
renderView(true);
