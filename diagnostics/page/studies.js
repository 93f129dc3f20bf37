// The charts that only some reports have: a benchmark's, and the errors against a second model.

const hueOf = (series) => `series-${series % 6}`;

// Places 0 to `count` - 1 from left to right, against a logarithmic scale. Each of a line's points
// has a place `x`, a `y`, a title and perhaps classes, a radius and an onclick.
function linePlot({ lines, count, xText, yText, yTitle, level, width = 600 }) {
  const box = { left: 70, right: width - 16, top: 10, bottom: 170 };
  const values = lines.flatMap(({ points }) => points.map(({ y }) => y));
  const ys = logScale(level ? [...values, level.y] : values, box.bottom, box.top);
  const placeX = (x) => box.left + ((box.right - box.left) * (x + 0.5)) / count;
  const marks = Array.from({ length: count }, (_, x) => x)
    .filter((x) => x % Math.ceil(count / 6) === 0);
  const drawLine = ({ points, classes }) => svg(
    "g", { class: classes },
    svg("polyline", {
      class: "line", points: points.map(({ x, y }) => `${placeX(x)},${ys.place(y)}`).join(" "),
    }),
    points.map(({ x, y, title, classes: own = "", r = 3.5, onclick }) => svg("circle", {
      class: `point ${own}`, cx: placeX(x), cy: ys.place(y), r, ...(onclick && { onclick }),
    }, svg("title", {}, title))),
  );
  return svg(
    "svg", { class: "plot", viewBox: `0 0 ${width} 190` },
    rulesOf(ys, box, yText, yTitle),
    marks.map((x) => plotLabel(placeX(x), box.bottom + 14, "middle", xText(x))),
    level && [
      svg("path", { class: "ceiling", d: `M${box.left},${ys.place(level.y)}H${box.right}` }),
      plotLabel(box.right, ys.place(level.y) - 3, "end", level.name),
    ],
    lines.map(drawLine),
  );
}

function layerErrorPlot({ layers, layer_tolerance: tolerance, first_difference: first }, select) {
  if (layers.length === 0) return html("p", { class: "faint" }, "The two files name no tensor alike.");
  const highest = layers.reduce((most, { error }) => Math.max(most, error ?? 0), 1e-3);
  const points = layers.map(({ tensor, error, position }, x) => ({
    x,
    // A logarithmic scale has no place for zero or infinity.
    y: error === null ? 10 * highest : Math.max(error, Math.min(tolerance / 1e3, 1e-8) || 1e-8),
    title: `${tensor}: ${error?.toExponential(1) ?? "NaN or infinite"}`,
    classes: tensor === first?.tensor || error === null ? "suspect" : "",
    r: layers.length > 100 ? 2.5 : 4,
    onclick: () => select(nodes[position]),
  }));
  return linePlot({
    lines: [{ points, classes: hueOf(0) }],
    count: layers.length,
    xText: (x) => shortened(layers[x].node, 34),
    yText: (y) => y.toExponential(0),
    yTitle: "relative error",
    level: tolerance > 0 && { y: tolerance, name: "rounding" },
    width: 1300,
  });
}

// One for each runtime, way of passing tensors and count of contexts, with a row for each size.
function benchSeries({ sizes }) {
  const rowsOf = (runtime, measurements, x) => measurements.map((row) => ({
    ...row, x,
    name: [
      runtime, row.copies !== null && `${row.copies ? "with" : "no"} copies`,
      counted(row.contexts, "context"),
    ].filter(Boolean).join(", "),
  }));
  const rows = sizes.flatMap(({ measurements, against }, x) => [
    ...rowsOf("opfuse", measurements, x),
    ...(against ? rowsOf(against.runtime, against.measurements, x) : []),
  ]);
  return [...Map.groupBy(rows, ({ name }) => name)]
    .map(([name, own], i) => ({ name, rows: own, classes: hueOf(i) }));
}

// Lines over a sweep, and bars for a single size.
function benchChart(report, valueOf, valueText, yTitle) {
  const series = benchSeries(report);
  if (report.sizes.length === 1) {
    const most = Math.max(...series.map(({ rows }) => valueOf(rows[0])));
    return html("div", { class: "bars" }, series.map(({ name, rows: [row], classes }) => html(
      "div", { class: classes },
      html("span", {}, name),
      html("div", { class: "bar", style: `width: ${(100 * valueOf(row)) / most}%` }),
      html("span", {}, valueText(valueOf(row))),
    )));
  }
  const xText = (x) => Object.entries(report.sizes[x].dims).map((pair) => pair.join("=")).join(", ");
  const lines = series.map(({ name, rows, classes }) => ({
    classes,
    points: rows.map((row) => ({
      x: row.x, y: valueOf(row), title: `${name}, at ${xText(row.x)}: ${valueText(valueOf(row))}`,
    })),
  }));
  return html(
    "div", { class: "with-legend" },
    linePlot({ lines, count: report.sizes.length, xText, yText: valueText, yTitle, width: 460 }),
    html("ul", {}, series.map(({ name, classes }) => html("li", { class: classes }, name))),
  );
}

function studies({ sizes, against }, select) {
  const section = (id, title, chart) =>
    html("section", {}, html("h2", {}, title), html("div", { id }, chart));
  if (against?.layers) {
    const title = `Error of each tensor against ${against.model}`;
    return [section("layer-errors", title, layerErrorPlot(against, select))];
  }
  return sizes ? [
    section("latency", "Median latency",
      benchChart(data.report, (row) => row.latency_us.p50, timeText, "latency")),
    section("throughput", "Runs in a second",
      benchChart(data.report, (row) => row.per_s, figures, "runs/s")),
  ] : [];
}
