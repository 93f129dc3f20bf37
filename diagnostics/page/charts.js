// Where the time goes, and how near the kernels come to the device's ceilings.

function layersText(alike) {
  const [first, ...others] = new Set(alike.map(({ layer }) => layer));
  return others.length > 0 ? `${first} and ${others.length} more` : first;
}

function timeBars(select) {
  return parts.map(({ alike, us }) => html(
    "button", { class: alike[0].emitter, title: alike[0].title, onclick: () => select(alike[0]) },
    html("span", {}, html("bdi", {}, layersText(alike))),
    html("span", { class: "faint" }, `${alike.length}×`),
    html("div", { class: "bar", style: `width: ${(100 * us) / parts[0].us}%` }),
    html("span", {}, timeText(us)),
    html("span", { class: "faint" }, `${((100 * us) / (totalUs || 1)).toFixed(1)}%`),
  ));
}

// Whole decades around `values`, and a function from a value to its place between two ends.
function logScale(values, start, end) {
  const extreme = (pick) => Math.log10(values.reduce((a, b) => pick(a, b)));
  const least = Math.floor(extreme(Math.min));
  const decades = Math.max(Math.ceil(extreme(Math.max)) - least, 1);
  return {
    ticks: Array.from({ length: decades + 1 }, (_, i) => 10 ** (least + i)),
    place: (value) => start + ((end - start) * (Math.log10(value) - least)) / decades,
  };
}

const everyNth = (ticks) => ticks.filter((_, i) => i % Math.ceil(ticks.length / 7) === 0);
const plotLabel = (x, y, anchor, text, more = {}) =>
  svg("text", { class: "faint", x, y, "text-anchor": anchor, ...more }, text);

// The horizontal grid of a plot, with its labels and its title.
function rulesOf(ys, box, text, title) {
  return [
    everyNth(ys.ticks).map((y) => [
      svg("path", { class: "grid", d: `M${box.left},${ys.place(y)}H${box.right}` }),
      plotLabel(box.left - 4, ys.place(y) + 3, "end", text(y)),
    ]),
    plotLabel(-(box.top + box.bottom) / 2, 11, "middle", title, { transform: "rotate(-90)" }),
  ];
}

// One point for each part of the model. A ceiling is flat at `top`, from where a line through the
// origin with the given slope meets it.
function logPlot({ points, ceilings, xTitle, yTitle, xText = figures }, select) {
  const box = { left: 46, right: 352, top: 12, bottom: 158 };
  const corners = ceilings.map(({ top, slope }) => ({ x: top / slope, y: top }));
  const xs = logScale([...points, ...corners].map(({ x }) => x), box.left, box.right);
  const ys = logScale([...points, ...corners].map(({ y }) => y), box.bottom, box.top);
  const at = (x, y) => `${xs.place(x)},${ys.place(y)}`;
  // From the highest down, each label keeps clear of the one above.
  let labelY = -Infinity;
  const drawCeiling = ({ top, slope, name }) => {
    const first = Math.max(xs.ticks[0], ys.ticks[0] / slope);
    const line = [at(first, first * slope), at(top / slope, top), at(xs.ticks.at(-1), top)];
    labelY = Math.max(ys.place(top) + 2, labelY + 9);
    return [
      svg("polyline", { class: "ceiling", points: line.join(" ") },
        svg("title", {}, `${name}: ${figures(top)} ${yTitle}`)),
      plotLabel(box.right + 3, labelY, "start", name),
    ];
  };
  const drawPoint = ({ x, y, part }) => {
    const [kernel] = part.alike;
    const isSuspect = part.alike.some((one) => one.beats_datasheet);
    return svg("circle", {
      class: `point ${kernel.emitter} ${isSuspect ? "suspect" : ""}`,
      cx: xs.place(x), cy: ys.place(y), r: 3 + 9 * Math.sqrt(part.us / totalUs),
      onclick: () => select(kernel),
    }, svg("title", {}, `${kernel.layer}, ${kernel.title}: ${figures(y)} ${yTitle}`));
  };
  return svg(
    "svg", { class: "plot", viewBox: "0 0 400 190" },
    everyNth(xs.ticks).map((x) => [
      svg("path", { class: "grid", d: `M${xs.place(x)},${box.top}V${box.bottom}` }),
      plotLabel(xs.place(x), box.bottom + 12, "middle", xText(x)),
    ]),
    rulesOf(ys, box, figures, yTitle),
    plotLabel((box.left + box.right) / 2, box.bottom + 26, "middle", xTitle),
    ceilings.toSorted((a, b) => b.top - a.top).map(drawCeiling),
    points.map(drawPoint),
  );
}

// `place` takes a part's first kernel and the mean time of all of them.
function pointsOf(place) {
  return parts
    .map((part) => ({ ...place(part.alike[0], part.us / part.alike.length), part }))
    .filter(({ x, y }) => x > 0 && y > 0 && Number.isFinite(x * y));
}

function rooflinePlot(select) {
  const points = pointsOf(({ flops, bytes }, us) => ({ x: flops / bytes, y: flops / us / 1e6 }));
  if (points.length === 0) return html("p", { class: "faint" }, "No kernel has a matmul or a convolution.");
  const { tflop_per_s: plain, memory_tb_per_s: slope } = data.ceilings;
  // Split fp32 takes three products on tensor cores for each one of the model.
  const split = { "3×fp16": plain.fp16 / 3, "3×tf32": plain.tf32 / 3 };
  const rates = steps.some((kernel) => kernel.splits_fp32) ? { ...plain, ...split } : plain;
  const ceilings = hasCeilings ? Object.entries(rates).map(([name, top]) => ({ name, top, slope })) : [];
  return logPlot({ points, ceilings, xTitle: "operations for each byte", yTitle: "TFLOP/s" }, select);
}

function bandwidthPlot(select) {
  const points = pointsOf(({ bytes }, us) => ({ x: bytes, y: bytes / us / 1e3 }));
  if (points.length === 0) return html("p", { class: "faint" }, "No kernel moves any bytes.");
  const memory = {
    name: "peak", top: 1e3 * data.ceilings.memory_tb_per_s, slope: 1e-3 / data.launch_us,
  };
  const ceilings = hasCeilings ? [memory] : [];
  const xTitle = hasCeilings ? "bytes moved; the slope is a launch's latency" : "bytes moved";
  return logPlot({ points, ceilings, xTitle, yTitle: "GB/s", xText: bytesText }, select);
}
