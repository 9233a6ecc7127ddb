"use strict";
const PAGE_SIZE = 48;
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);

const rows = data.rows.map((cells) => {
  const [runNumber, name, status, clean, adv, label, iterations, message, cleanProb, advProb, size, pictures] = cells;
  const run = data.runs[runNumber];
  const [cleanName, advName, labelName] = [clean, adv, label].map((index) => run.classes[index] ?? "");
  const text = [name, cleanName, advName, labelName].join("\n").toLowerCase();
  return { run, runNumber, name, status, cleanName, advName, labelName, iterations, message, cleanProb, advProb, size, pictures, text };
});

// Rows that lack the figure go last, whichever way the rest are sorted.
const byFigure = (key, sign) => (a, b) => (a[key] === null) - (b[key] === null) || sign * (a[key] - b[key]);
const collator = new Intl.Collator(undefined, { numeric: true });
const orders = {
  smallest: byFigure("size", 1),
  largest: byFigure("size", -1),
  name: (a, b) => collator.compare(a.name, b.name) || a.runNumber - b.runNumber,
  confidence: byFigure("cleanProb", -1),
  iterations: byFigure("iterations", -1),
};

// append() makes text nodes of strings, so no name is ever read as markup.
function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter(Boolean));
  return node;
}

function panel(url, title, className, probability) {
  const answer = className && probability !== null && `${className} ${(100 * probability).toFixed(1)}%`;
  const caption = element("figcaption", {}, element("small", {}, title), answer);
  return element("figure", {}, url && element("img", { src: url, alt: title }), caption);
}

function card(row) {
  const [source, output, change] = row.pictures ?? [];
  const fooled = row.status === "fooled";
  const chip = element("span", { className: "chip", title: row.run.name });
  chip.style.background = row.run.colour;
  const facts = [
    fooled ? `${row.run.norm} ${row.size}` : `${row.status.replace("_", " ")}: ${row.message}`,
    row.iterations && `${row.iterations} ${row.iterations === 1 ? "step" : "steps"}`,
    row.labelName && `label: ${row.labelName}`,
    data.runs.length > 1 && row.run.name,
  ];
  const panels = [
    row.cleanName && panel(source, "source", row.cleanName, row.cleanProb),
    fooled && panel(output, "adversarial", row.advName, row.advProb),
    change && panel(change, "change, amplified"),
  ];
  return element(
    "article",
    { className: "card" },
    element("h4", {}, chip, row.name),
    element("div", { className: "panels" }, ...panels),
    element("p", {}, facts.filter(Boolean).join(" · ")),
  );
}

let matches = [];

function showMore() {
  const shown = byId("gallery").childElementCount;
  byId("gallery").append(...matches.slice(shown, shown + PAGE_SIZE).map(card));
  byId("more").hidden = shown + PAGE_SIZE >= matches.length;
}

function update() {
  const [search, status, run] = ["search", "status", "run"].map((id) => byId(id).value);
  const [words, picturedOnly] = [search.trim().toLowerCase(), byId("pictured").checked];
  matches = rows
    .filter((row) => row.text.includes(words) && (!status || row.status === status))
    .filter((row) => (!run || row.runNumber === Number(run)) && (!picturedOnly || row.pictures))
    .sort(orders[byId("sort").value]);
  const pictured = matches.filter((row) => row.pictures).length;
  const sampled = rows.length < data.total ? ` The page lists ${rows.length} of the ${data.total} rows in results.csv.` : "";
  byId("count").textContent = `${matches.length} of ${rows.length} rows, ${pictured} with pictures.${sampled}`;
  byId("gallery").replaceChildren();
  showMore();
}

document.querySelector(".controls").addEventListener("input", update);
byId("more").addEventListener("click", showMore);
update();
