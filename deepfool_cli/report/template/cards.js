"use strict";
// The rows, and how one is drawn: small in the gallery, or large beside the same image in the other runs.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);

const rows = data.images.flatMap(([name, inEachRun]) => {
  const siblings = inEachRun.map((cells, runNumber) => {
    const [path, status, message, iterations, label, clean, adv, cleanProb, advProb, size, fates, drawn] = cells;
    const run = data.runs[runNumber];
    const [labelName, cleanName, advName] = [label, clean, adv].map((index) => run.classes[index] ?? "");
    const [source, change, step, amplification, output, note] = drawn ?? [];
    const pictures = { source: data.files[source], change: data.files[change], output: data.files[output], step, amplification };
    const pictured = Boolean(pictures.source || pictures.output);
    return {
      name, path: run.root + (path || name), run, runNumber, status, fates, message, iterations,
      labelName, cleanName, advName, cleanProb, advProb, size, pictures, pictured, note,
    };
  });
  return siblings.map((row) => Object.assign(row, { siblings }));
});

// append() makes text nodes of strings, so no name is ever read as markup.
function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter(Boolean));
  return node;
}

const percent = (share) => (share >= 0.9995 ? ">99.9%" : `${(100 * share).toFixed(1)}%`);
const digits = (value) => Number(value.toPrecision(3));
const sizeText = (row) => (row.run.norm === "2" ? `L2 ${digits(row.size)}` : `L∞ ${digits(255 * row.size)}/255`);

async function pixelsOf(url) {
  const image = element("img", { src: url });
  await image.decode();
  const context = element("canvas", { width: image.width, height: image.height }).getContext("2d");
  context.drawImage(image, 0, 0);
  return context.getImageData(0, 0, image.width, image.height);
}

// The address of `base` plus `factor` times the change. With no base, it is drawn on mid-grey.
async function withChange(pictures, base, factor) {
  const [change, under] = await Promise.all([pixelsOf(pictures.change), base && pixelsOf(base)]);
  const values = change.data;
  for (let index = 0; index < values.length; index++) {
    if (index % 4 < 3) values[index] = (under ? under.data[index] : 128) + (values[index] - 128) * pictures.step * factor;
  }
  const canvas = element("canvas", { width: change.width, height: change.height });
  canvas.getContext("2d").putImageData(change, 0, 0);
  return canvas.toDataURL();
}

function panel(url, title, className, probability) {
  const image = url && element("img", { alt: title });
  if (image) Promise.resolve(url).then((address) => (image.src = address));
  const answer = className && probability !== null && `${className} ${percent(probability)}`;
  return element("figure", {}, image, element("figcaption", {}, element("small", {}, title), answer));
}

function panels(row) {
  const { source, change, output, amplification } = row.pictures;
  return element(
    "div",
    { className: "panels" },
    row.cleanName && panel(source, "source", row.cleanName, row.cleanProb),
    row.advName && panel(change ? withChange(row.pictures, source, 1) : output, "adversarial", row.advName, row.advProb),
    change && panel(withChange(row.pictures, null, amplification), `change, amplified ${amplification}×`),
  );
}

function facts(row) {
  const parts = [
    ...row.fates,
    row.status === "fooled" ? sizeText(row) : !row.fates.length && `${row.status.replace("_", " ")}: ${row.message}`,
    row.iterations && `${row.iterations} ${row.iterations === 1 ? "step" : "steps"}`,
    row.labelName && `label: ${row.labelName}`,
    data.runs.length > 1 && row.run.name,
    row.note,
  ];
  return element("p", { className: "note" }, parts.filter(Boolean).join(" · "));
}

const chip = (row) => element("span", { className: `chip run${row.runNumber % 7}` });

function enlarge(chosen) {
  const section = (row) =>
    element("section", {}, element("h4", {}, chip(row), row.run.name), element("p", {}, row.path), panels(row), facts(row));
  byId("large-name").textContent = chosen.name;
  byId("large-runs").replaceChildren(...[chosen, ...chosen.siblings.filter((row) => row !== chosen)].map(section));
  byId("large").showModal();
  byId("large").scrollTop = 0;
}

function card(row) {
  const properties = {
    className: "card",
    tabIndex: 0,
    role: "button",
    onclick: () => enlarge(row),
    onkeydown: (event) => {
      if (event.key !== "Enter" && event.key !== " ") return;
      event.preventDefault(); // or the same key would press Close
      enlarge(row);
    },
  };
  return element("article", properties, element("h4", {}, chip(row), row.name), panels(row), facts(row));
}
