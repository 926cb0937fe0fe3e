// Draws the report from the embedded data. Names only ever reach the page as text nodes.
"use strict";

const { manifest, nodes, kernels: wiring, sources, buffers, tasks } = JSON.parse(document.getElementById("data").textContent);
const kernels = manifest.kernels.map((kernel, index) => ({ ...kernel, ...wiring[index], index }));
const totalTime = kernels.reduce((sum, kernel) => sum + kernel.time_us, 0);
const timeSource = [...new Set(kernels.map((kernel) => kernel.time_source))].sort().join(" and ") || "predicted";
const isUntried = (kernel) => kernel.run_on_hardware === false; // Older manifests do not say.
const ROW = 22; // As --row in the style sheet.
const COLOURS = ["#3b6fc4", "#b9651b", "#2e8b63", "#9556b8", "#b8475c", "#1f8799", "#7a7a2a"];

// ---- Elements and units

const byId = (id) => document.getElementById(id);
const colourOf = (index) => COLOURS[index % COLOURS.length];
const largest = (values, least) => values.reduce((most, value) => Math.max(most, value), least);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS(byId("roofline").namespaceURI, tag), attributes, children);
const fact = ([term, value]) => html("div", {}, html("dt", {}, term), html("dd", {}, String(value)));
const bar = (fraction) => html("div", { class: "bar", style: `width:${100 * fraction}%` });

function scaled(value, base, units) {
  let power = 0;
  for (; value >= base && power < units.length - 1; power++) value /= base;
  return `${Number(value.toFixed(value < 10 ? 2 : 1))} ${units[power]}`;
}
const bytes = (value) => scaled(value, 1024, ["B", "KiB", "MiB", "GiB"]);
const flops = (value) => scaled(value, 1000, ["FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP"]);
const time = (value) => scaled(value, 1000, ["µs", "ms", "s"]);
const percent = (value) => `${(100 * value).toFixed(1)}%`;

// ---- Graphs: one row for each node, with the edges in lanes beside them, as in a commit log

// A value keeps its lane from the row that makes it to the last row that reads it.
function assignLanes(items) {
  const lastReader = items.map((_, row) => row);
  items.forEach((item, row) => item.inputs.forEach((input) => (lastReader[input] = row)));
  const busyUntil = [];
  return items.map((_, row) => {
    const free = busyUntil.findIndex((until) => until <= row);
    const lane = free < 0 ? busyUntil.length : free;
    busyUntil[lane] = lastReader[row];
    return lane;
  });
}

function drawGraph(pane, items, rows, colours) {
  const lanes = assignLanes(items);
  const count = largest(lanes, 0) + 1;
  const pitch = Math.min(12, 110 / count);
  const x = (row) => 14 + lanes[row] * pitch;
  const y = (row) => (row + 0.5) * ROW;
  const edge = (from, to) => `M${x(from)} ${y(from)}V${y(to) - 12}Q${x(from)} ${y(to)} ${x(to)} ${y(to)}`;
  const edges = items.flatMap((item, row) => item.inputs.map((input) => edge(input, row)));
  const width = 14 + count * pitch;
  const drawing = svg("svg", { width, height: items.length * ROW }, svg("path", { d: edges.join("") }));
  colours.forEach((colour, row) => drawing.append(svg("circle", { cx: x(row), cy: y(row), r: 3.5, fill: colour })));
  pane.style.setProperty("--gutter", `${width + 4}px`);
  pane.replaceChildren(drawing);
  rows.forEach((row) => pane.append(row));
}

const tag = (index) => html("span", { class: "tag", style: `background:${colourOf(index)}` }, `#${index}`);

const nodeRows = nodes.map((node) =>
  html(
    "button",
    { class: "row", "data-kernels": node.kernels.join(" "), title: `${node.name}\n${node.type}` },
    html("b", {}, node.operator),
    html("span", { class: "name faint path" }, html("bdi", {}, node.name)),
    node.kernels.length ? tag(node.kernels[0]) : html("span", { class: "faint" }, node.port ? node.type : "removed"),
  ),
);

const slowestTime = largest(kernels.map((kernel) => kernel.time_us), 1e-9);
const kernelRows = kernels.map((kernel) =>
  html(
    "button",
    { class: "row", "data-kernels": kernel.index, title: kernel.name },
    tag(kernel.index),
    html("span", { class: "name" }, kernel.name),
    isUntried(kernel) ? html("span", { class: "untried", title: "Its form has never run on hardware" }, "untried") : "",
    html("span", { class: "time" }, time(kernel.time_us)),
    html("span", { class: "meter" }, bar(kernel.time_us / slowestTime)),
  ),
);

function drawKernels() {
  const sorted = byId("slowest").checked;
  const order = sorted ? [...kernels].sort((a, b) => b.time_us - a.time_us) : kernels;
  const items = sorted ? order.map(() => ({ inputs: [] })) : order;
  const indices = order.map((kernel) => kernel.index);
  drawGraph(byId("kernels"), items, indices.map((index) => kernelRows[index]), indices.map(colourOf));
}

// ---- Plots

const PLOT = { left: 58, right: 446, top: 8, bottom: 168 };
const scale = (low, high, from, to) => (value) => from + ((value - low) / (high - low)) * (to - from);

function drawAxes(plot, xTicks, yTicks, xTitle, area = PLOT) {
  for (const [x, label] of xTicks) {
    plot.append(svg("line", { class: "grid", x1: x, x2: x, y1: area.top, y2: area.bottom }));
    plot.append(svg("text", { x, y: area.bottom + 12, "text-anchor": "middle" }, label));
  }
  for (const [y, label] of yTicks) {
    plot.append(svg("line", { class: "grid", x1: area.left, x2: area.right, y1: y, y2: y }));
    plot.append(svg("text", { x: area.left - 5, y: y + 3, "text-anchor": "end" }, label));
  }
  plot.append(svg("text", { x: (area.left + area.right) / 2, y: area.bottom + 25, "text-anchor": "middle" }, xTitle));
}

// A logarithmic axis that covers the values with a margin, and has a tick at each power of ten.
function logAxis(values, from, to) {
  const logs = values.map(Math.log10);
  const low = -largest(logs.map((log) => -log), -Infinity) - 0.2;
  const high = largest(logs, -Infinity) + 0.3;
  const place = (value) => scale(low, high, from, to)(Math.log10(value));
  const powers = Array.from({ length: Math.floor(high) - Math.ceil(low) + 1 }, (_, step) => Math.ceil(low) + step);
  const ticks = powers.map((power) => [place(10 ** power), String(Number(`1e${power}`))]);
  return { place, low: 10 ** low, high: 10 ** high, ticks };
}

function drawRoofline() {
  const plot = byId("roofline");
  const bandwidth = manifest.gpu.memory_gb_per_s / 1000; // TB/s, so that it times FLOP/byte is TFLOP/s.
  const shown = kernels.filter((kernel) => kernel.flops && kernel.bytes && kernel.time_us);
  const intensity = (kernel) => kernel.flops / kernel.bytes;
  const rate = (kernel) => kernel.flops / kernel.time_us / 1e6;
  const peaks = [...new Set((shown.length ? shown : kernels).map((kernel) => kernel.peak_tflops))];
  const x = logAxis([1, ...shown.map(intensity), ...peaks.map((peak) => peak / bandwidth)], PLOT.left, PLOT.right);
  const y = logAxis([x.low * bandwidth, ...shown.map(rate), ...peaks], PLOT.bottom, PLOT.top);
  drawAxes(plot, x.ticks, y.ticks, "FLOP per byte");
  plot.append(svg("text", { transform: "translate(12 88) rotate(-90)", "text-anchor": "middle" }, "TFLOP/s"));
  for (const peak of peaks) {
    const corners = [[x.low, x.low * bandwidth], [peak / bandwidth, peak], [x.high, peak]];
    plot.append(svg("polyline", { class: "roof", points: corners.map(([a, b]) => [x.place(a), y.place(b)]).join(" ") }));
    plot.append(svg("text", { x: PLOT.right - 3, y: y.place(peak) - 4, "text-anchor": "end" }, `${Math.round(peak)} TFLOP/s`));
  }
  for (const kernel of shown) {
    const place = { cx: x.place(intensity(kernel)), cy: y.place(rate(kernel)), r: 2.5 + 3.5 * Math.sqrt(kernel.time_us / slowestTime) };
    const title = svg("title", {}, `#${kernel.index} ${kernel.name}, ${time(kernel.time_us)}`);
    plot.append(svg("circle", { class: "point", "data-kernels": kernel.index, ...place }, title));
  }
  byId("roofline-note").textContent = `${timeSource}, for the ${shown.length} kernels that multiply and add`;
}

function drawMemory() {
  const plot = byId("memory");
  const count = Math.max(kernels.length, 1);
  const top = Math.max(manifest.memory.arena_bytes, 4);
  const x = scale(0, count, PLOT.left, PLOT.right);
  const y = scale(0, top, PLOT.bottom, PLOT.top);
  const step = Math.ceil(count / 8);
  const xTicks = Array.from({ length: Math.ceil(count / step) }, (_, tick) => [x(tick * step + 0.5), `#${tick * step}`]);
  const yTicks = [0, 0.25, 0.5, 0.75, 1].map((part) => [y(part * top), bytes(part * top)]);
  drawAxes(plot, xTicks, yTicks, "Each block is a tensor, from the launch that writes it to the last that reads it");
  for (const { offset, bytes: size, first, last } of buffers) {
    const place = { x: x(first), width: x(last + 1) - x(first), y: y(offset + size), height: Math.max(y(0) - y(size), 1) };
    const title = svg("title", {}, `${bytes(size)}, from #${first} to #${last}`);
    plot.append(svg("rect", { class: "block", "data-kernels": first, ...place }, title));
  }
}

// A megakernel's tasks, one row for each multiprocessor. A kernel's are two paths, since there may be thousands.
function drawTimeline() {
  const [plot, { blocks, time_source: source }] = [byId("timeline"), manifest.megakernel];
  const area = { left: 40, right: 1385, top: 6, bottom: 288 };
  const end = largest(tasks.map((task) => task[4]), 1e-3);
  const x = scale(0, end, area.left, area.right);
  const y = scale(0, blocks, area.top, area.bottom);
  const decade = 10 ** Math.floor(Math.log10(end / 10));
  const step = [1, 2, 5, 10].map((factor) => factor * decade).find((spacing) => spacing * 12 >= end);
  const xTicks = Array.from({ length: Math.floor(end / step) + 1 }, (_, tick) => [x(tick * step), time(tick * step)]);
  const yTicks = [...new Set([0, 1, 2, 3].map((part) => Math.floor((part * blocks) / 4)))].map((row) => [y(row), String(row)]);
  plot.setAttribute("viewBox", "0 0 1400 320");
  drawAxes(plot, xTicks, yTicks, "Pale: loading weights and waiting for inputs. Solid: running.", area);
  const box = (row, from, to) => `M${x(from)} ${y(row)}H${x(to)}V${y(row + 0.85)}H${x(from)}Z`;
  const paths = kernels.map(() => ({ waiting: "", running: "" }));
  for (const [row, index, start, ready, finish] of tasks) {
    paths[index].waiting += box(row, start, ready);
    paths[index].running += box(row, ready, finish);
  }
  paths.forEach(({ waiting, running }, index) => {
    const parts = [svg("path", { class: "waiting", d: waiting }), svg("path", { d: running })];
    const title = svg("title", {}, `#${index} ${kernels[index].name}`);
    plot.append(svg("g", { class: "tasks", "data-kernels": index, fill: colourOf(index) }, title, ...parts));
  });
  byId("timeline-note").textContent = `${source}, for ${tasks.length} tasks on ${blocks} multiprocessors`;
  byId("queues").hidden = false;
}

function drawPasses() {
  const most = largest(manifest.passes.map((pass) => pass.nodes_after), 1);
  for (const { name, nodes_before: before, nodes_after: after } of manifest.passes) {
    const cells = [html("span", {}, name), bar(after / most), html("span", {}, `${before} → ${after}`)];
    byId("passes").append(html("div", { class: before === after ? "pass faint" : "pass" }, ...cells));
  }
  for (const rewrite of manifest.rewrites) {
    const gain = rewrite.gain_us == null ? "" : `${rewrite.gain_source} gain ${rewrite.gain_us.toFixed(2)} µs, `;
    const facts = `${gain}${(100 * rewrite.corrected_fraction).toFixed(1)}% corrected`;
    byId("passes").append(html("p", {}, `${rewrite.kind} ${rewrite.name} (${facts}): ${rewrite.nodes.join(", ")}`));
  }
}

// ---- Choosing a kernel

function reveal(pane, row) {
  const outside = row && (row.offsetTop < pane.scrollTop || row.offsetTop + ROW > pane.scrollTop + pane.clientHeight);
  if (outside) pane.scrollTop = Math.floor((row.offsetTop - pane.clientHeight / 3) / ROW) * ROW;
}

function select(index, clickedPane) {
  const kernel = kernels[index];
  document.querySelectorAll(".selected").forEach((element) => element.classList.remove("selected"));
  document.querySelectorAll(`[data-kernels~="${index}"]`).forEach((element) => element.classList.add("selected"));
  for (const pane of [byId("nodes"), byId("kernels")]) {
    if (pane !== clickedPane) reveal(pane, pane.querySelector(".selected"));
  }
  const registers = kernel.registers ? `, ${kernel.registers} registers` : "";
  const parts = kernel.threads ? `${kernel.blocks} blocks of ${kernel.threads} threads` : `${kernel.blocks} tiles`;
  const facts = [
    ["ONNX nodes", kernel.nodes.join("\n") || "none"],
    ["Schedule", [kernel.template, ...Object.entries(kernel.schedule).map((knob) => knob.join("="))].join(" ")],
    ["Launch", `${parts}${registers}, ${bytes(kernel.shared_bytes)} shared`],
    ["Work", `${flops(kernel.flops)}, ${bytes(kernel.bytes)}`],
    ["Time", `${time(kernel.time_us)} ${kernel.time_source}: ${percent(kernel.time_us / totalTime)} of the run, ` +
      `${percent(kernel.roofline_us / kernel.time_us)} of the roofline`],
  ];
  if (isUntried(kernel)) facts.push(["Untried", "Its form has never run on hardware: use mlcc verify on a GPU"]);
  byId("chosen").textContent = `#${index} ${kernel.name}`;
  byId("facts").replaceChildren(...facts.map(fact));
  byId("source").textContent = sources[kernel.source];
}

let found = -1;
function search(from) {
  const wanted = byId("search").value.toLowerCase();
  const matches = nodes.map((node) => wanted !== "" && `${node.operator} ${node.name}`.toLowerCase().includes(wanted));
  nodeRows.forEach((row, index) => row.classList.toggle("match", matches[index]));
  found = matches.includes(true, from) ? matches.indexOf(true, from) : matches.indexOf(true);
  if (found < 0) return;
  reveal(byId("nodes"), nodeRows[found]);
  if (nodes[found].kernels.length) select(nodes[found].kernels[0], byId("nodes"));
}

// ---- The page

document.title = `${manifest.name} · mlcc report`;
byId("name").textContent = manifest.name;
byId("subtitle").textContent = `${manifest.target} (${manifest.gpu.card}) · ${manifest.precision} · -O${manifest.flags.level}`;
byId("totals").append(...[
  tasks.length ? ["Megakernel, predicted", time(manifest.megakernel.time_us)] : [`Kernel time, ${timeSource}`, time(totalTime)],
  ["Launches", manifest.launches],
  ["Work", flops(manifest.flops)],
  ["Memory traffic", bytes(manifest.bytes)],
  ["Weights", bytes(manifest.memory.weights_bytes)],
  ["Arena", bytes(manifest.memory.arena_bytes)],
].map(fact));
byId("nodes-note").textContent = `${nodes.filter((node) => !node.port).length} ONNX nodes`;
const untried = kernels.filter(isUntried).length;
byId("kernels-note").textContent = `${kernels.length} kernels${untried ? `, ${untried} never run on hardware` : ""}`;
drawGraph(byId("nodes"), nodes, nodeRows, nodes.map((node) => (node.kernels.length ? colourOf(node.kernels[0]) : "#98a2b3")));
drawKernels();
drawRoofline();
drawMemory();
drawPasses();
if (tasks.length) drawTimeline();

document.addEventListener("click", ({ target }) => {
  const indices = target.closest("[data-kernels]")?.dataset.kernels;
  if (indices) select(parseInt(indices), target.closest(".graph"));
});
byId("slowest").addEventListener("change", () => {
  drawKernels();
  byId("kernels").scrollTop = 0;
});
byId("search").addEventListener("input", () => search(0));
byId("search").addEventListener("keydown", ({ key }) => key === "Enter" && search(found + 1));
if (kernels.length) select(kernels.findIndex((kernel) => kernel.time_us >= slowestTime));
