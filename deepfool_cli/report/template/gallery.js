// Filtering and sorting. The controls' state is kept in the address, so Back and a shared link both restore it.
const PAGE_SIZE = 48;
const controls = [...byId("controls").elements];
const collator = new Intl.Collator(undefined, { numeric: true });
const CLASS_FIELDS = { "": ["cleanName", "advName"], before: ["cleanName"], after: ["advName"], label: ["labelName"] };
let matches = [];

// Rows that lack the figure go last, whichever way the rest are sorted.
function ordering(key, sign) {
  if (key === "name") return (a, b) => sign * collator.compare(a.name, b.name);
  return (a, b) => (a[key] === null) - (b[key] === null) || sign * (a[key] - b[key]);
}

function showMore() {
  const shown = byId("gallery").childElementCount;
  byId("gallery").append(...matches.slice(shown, shown + PAGE_SIZE).map(card));
  byId("more").hidden = shown + PAGE_SIZE >= matches.length;
}

function update() {
  const chosen = Object.fromEntries(controls.map((control) => [control.id, control.value]));
  const words = chosen.search.trim().toLowerCase();
  matches = rows
    .filter((row) => row.name.toLowerCase().includes(words))
    .filter((row) => !chosen.status || (row.fates.length ? row.fates : [row.status]).includes(chosen.status))
    .filter((row) => !chosen.class || CLASS_FIELDS[chosen.when].some((field) => row[field] === chosen.class))
    .filter((row) => (!chosen.run || row.runNumber === Number(chosen.run)) && (!chosen.pictured || row.pictured))
    .sort(ordering(chosen.sort || "size", chosen.order ? -1 : 1));
  const pictured = matches.filter((row) => row.pictured).length;
  const found = matches.length ? `${matches.length} of ${rows.length} rows, ${pictured} with pictures.` : "Nothing matches.";
  const sampled = rows.length < data.total ? ` The page lists ${rows.length} of the ${data.total} rows in results.csv.` : "";
  byId("count").textContent = found + sampled;
  byId("gallery").replaceChildren();
  showMore();
}

function restore() {
  const saved = new URLSearchParams(location.hash.slice(1));
  for (const control of controls) {
    control.value = saved.get(control.id) ?? "";
    if (control.selectedIndex === -1) control.value = "";
  }
  update();
}

const classNames = new Set(rows.flatMap((row) => [row.labelName, row.cleanName, row.advName]).filter(Boolean));
for (const name of [...classNames].sort(collator.compare)) byId("class").append(element("option", { value: name }, name));

byId("controls").addEventListener("submit", (event) => event.preventDefault());
byId("controls").addEventListener("input", () => {
  const set = controls.filter((control) => control.value).map((control) => [control.id, control.value]);
  history.replaceState(null, "", `#${new URLSearchParams(set)}`);
  update();
});
byId("more").addEventListener("click", showMore);
byId("large").addEventListener("click", (event) => event.target === byId("large") && byId("large").close());
addEventListener("hashchange", restore);
addEventListener("pageshow", (event) => event.persisted && restore());
restore();
