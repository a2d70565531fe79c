// Renders the table of cases. A collapsed case shows its first variant in the current sort order.

const getById = (id) => document.getElementById(id);
const table = getById("table");
const headers = [...table.tHead.rows[0].cells];
const compareNatural = new Intl.Collator("en", { numeric: true }).compare;
const { statuses, variants, cases } = JSON.parse(getById("rows").textContent);
const FILTERS = ["family", "status", "target", "fusion", "schedule", "threads"];

// Search ignores punctuation and suffixes: "ResNet-18" matches resnet18, and "pooling" matches pool.
const normalizeText = (text) => text.toLowerCase().replace(/[^\p{L}\p{N}\s]/gu, "");
const getStems = (text) => normalizeText(text).split(/\s+/).map((term) => term.replace(/(?<=...)(ing|s)$/, ""));

for (const entry of cases) {
  entry.searchText = normalizeText(entry.searchText);
  entry.rows = entry.rows.map(([variantIndex, status, magnitude, note, texts, sortKeys]) => {
    const variant = variants[variantIndex];
    const severityRank = statuses.indexOf(status) + 1 / (1 + magnitude);
    const filterValues = { ...variant, threads: String(variant.threads), status, family: entry.id.split("/")[0] };
    return { id: entry.id, variant, status, filterValues, note, texts, sortKeys: [entry.id, severityRank, ...sortKeys] };
  });
}

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter(Boolean));
  return element;
}

function createRow(row, className, ...firstCellContent) {
  const note = row.note && createElement("small", { className: "row-note" }, row.note);
  const badge = createElement("span", { className: `badge ${row.status}` }, row.status);
  // The first two columns are the case and the status.
  const cells = row.texts.map((text, index) => {
    const cell = createElement("td", { className: typeof row.sortKeys[index + 2] === "number" ? "number" : "" }, text);
    cell.dataset.label = headers[index + 2].textContent.trim();
    return cell;
  });
  const element = createElement("tr", { className }, createElement("td", {}, ...firstCellContent, note), createElement("td", {}, badge), ...cells);
  element.dataset.variant = row.variant.id;
  return element;
}

const createLink = (row, text) => createElement("a", { href: buildHash({ case: row.id, show: row.variant.id }) }, text);
const createVariantRow = (row) => createRow(row, "variant", createLink(row, row.variant.name));

function createCaseRows(rows, isExpanded) {
  const [first] = rows;
  const label = rows.length > 1 ? `${rows.length} variants` : "1 variant";
  const toggle = createElement("button", { className: "toggle", ariaExpanded: String(isExpanded) }, label);
  toggle.dataset.case = first.id;
  const summary = createElement("small", { className: "case-summary" }, toggle, !isExpanded && ` ${first.variant.name}`);
  const caseRow = isExpanded ? { ...first, note: "", texts: first.texts.map(() => "") } : first;
  return [createRow(caseRow, "case", createLink(first, first.id), summary), ...(isExpanded ? rows.map(createVariantRow) : [])];
}

// Return the rows that match `state`, grouped by case. Cases and rows are in the sort order of `state`.
function selectRows(state) {
  const searchTerms = getStems(state.get("find") ?? "");
  const activeFilters = FILTERS.filter((name) => state.get(name));
  const requestedColumn = headers.findIndex((header) => header.dataset.key === state.get("sort"));
  const column = requestedColumn < 0 ? 1 : requestedColumn;
  const sign = state.get("down") ? -1 : 1;
  const compareRows = ({ sortKeys: { [column]: a } }, { sortKeys: { [column]: b } }) =>
    (a === null) - (b === null) || sign * (typeof a === "string" ? compareNatural(a, b) : a - b);
  headers.forEach((header, index) => {
    header.ariaSort = index === column ? (sign > 0 ? "ascending" : "descending") : null;
  });
  return cases
    .filter((entry) => searchTerms.every((term) => entry.searchText.includes(term)))
    .map((entry) => entry.rows.filter((row) => activeFilters.every((name) => row.filterValues[name] === state.get(name))))
    .filter((rows) => rows.length)
    .map((rows) => rows.sort(compareRows))
    .sort(([a], [b]) => compareRows(a, b));
}

// Return the table of variants for the page of case `caseId`, with `selectedVariantId` highlighted.
function createVariantTable(caseId, selectedVariantId) {
  const headerCells = headers.map((header, index) => createElement("th", {}, index ? header.textContent : "variant"));
  const rows = cases.find((entry) => entry.id === caseId).rows.map(createVariantRow);
  for (const row of rows) row.ariaCurrent = row.dataset.variant === selectedVariantId ? "true" : null;
  const head = createElement("thead", {}, createElement("tr", {}, ...headerCells));
  return createElement("table", { className: "variants" }, head, createElement("tbody", {}, ...rows));
}
