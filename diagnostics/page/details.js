// What the pane on the right says: of the whole report, of a node, or of a step.

const MOST_LINKS = 60;

function facts(entries) {
  const known = Object.entries(entries).filter(([, value]) => value);
  return html("dl", {}, known.map(([name, value]) => [html("dt", {}, name), html("dd", {}, value)]));
}

function titledList(title, entries) {
  return entries.length > 0 && [
    html("h3", {}, title),
    html("ul", {}, entries.map((entry) => html("li", {}, entry))),
  ];
}

function links(subjects, select) {
  const shown = subjects.slice(0, MOST_LINKS).map((subject) =>
    html("button", { onclick: () => select(subject) }, subject.title ?? subject.name));
  return [shown, subjects.length > MOST_LINKS && ` and ${subjects.length - MOST_LINKS} more`];
}

const reasonText = ({ rule, reason }) => (rule === "fuse" ? reason : `${rule}: ${reason}`);

function remarksOn(subjects, select) {
  const distinct = (list) => [...new Set(subjects.flatMap((node) => node[list]))];
  const refusal = (remark) => [
    reasonText(remark),
    remark.advice && html("div", { class: "faint" }, remark.advice),
    html("div", {}, links(nodesOf(remark), select)),
  ];
  const rewrite = ({ rule, decision }) => (decision ? `${rule} (decision ${decision})` : rule);
  return [
    titledList("Not fused", distinct("refused").map(refusal)),
    titledList("Rewrites", [...new Set(distinct("rewrites").map(rewrite))]),
  ];
}

function stepFacts(step, select) {
  const title = html("h3", { class: `name ${step.emitter}` }, step.title);
  const alike = steps.filter(({ like }) => like === step.like).length;
  return [
    title,
    step.beats_datasheet &&
      html("p", { class: "mismatch" }, "Faster than the datasheet allows, so likely wrong."),
    facts({
      Layer: step.layer,
      Emitter: `${step.emitter}: ${step.detail}`,
      Repeats: alike > 1 && `${alike} times`,
      Measured: isMeasured && `${timeText(step.us)}, ${figures(100 * step.share)}% of the run`,
      Predicted: hasCeilings && timeText(step.predicted_us),
      Roofline: step.bound && `${timeText(step.floor_us)}; ${step.bound} binds it`,
      Moves: bytesText(step.bytes),
      Arithmetic: step.flops > 0 && scaledText(step.flops, "FLOP"),
      Nodes: links(step.nodes, select),
    }),
  ];
}

function sourceSection(step) {
  return step && sourceOf(step) &&
    html("details", { open: "" }, html("summary", {}, "Source"), html("pre", {}, sourceOf(step)));
}

function stepDetails(step, select) {
  return [stepFacts(step, select), remarksOn(step.nodes, select), sourceSection(step)];
}

function nodeDetails(node, select) {
  const others = node.steps.filter((step) => step !== node.home);
  return [
    html("h3", { class: "name" }, node.name),
    facts({
      Operator: node.operator,
      Gives: node.types?.join(", "),
      Kernel: !node.home && "none: it is constant, rewritten away, or a view that costs nothing",
      "Also in": others.length > 0 && links(others, select),
    }),
    node.home && stepFacts(node.home, select),
    remarksOn(node.home?.nodes ?? [node], select),
    sourceSection(node.home),
  ];
}

function secondModelDetails({ model, relation, samples, k, outputs, ...parting }, select) {
  const share = (name, value) => value !== null && `${name} ${figures(100 * value)}%`;
  const fidelityOf = ({ name, cosine, top_1: top1, top_k: topK, error }) => `${name}: ${[
    cosine && `cosine ${cosine.min.toFixed(6)}`, share("top-1", top1), share(`top-${k}`, topK),
    `p99 error ${error.p99?.toExponential(1) ?? "inf"}`,
  ].filter(Boolean).join(", ")}`;
  const place = (layer) => layer && links([nodes[layer.position]], select);
  return [
    titledList(`Against ${model}, on ${counted(samples, "sample")}`, outputs.map(fidelityOf)),
    facts({
      "Judged as": relation !== "same_types" && `a ${relation} model`,
      "They part at": place(parting.first_difference),
      "Largest rise": place(parting.largest_rise),
    }),
  ];
}

function comparisonDetails({ unfused, fused, outputs, against, overflow, bisect }, select) {
  const side = ({ kernels: count, bytes, time_us: us, error }) => [
    counted(count, "kernel"), bytesText(bytes), us !== null && timeText(us),
    `error ${error?.toExponential(1) ?? "inf"}`,
  ].filter(Boolean).join(", ");
  const verdictOf = ({ name, verdict, reason }) =>
    [`${name}: `, html("span", { class: verdict }, verdict), reason && `; ${reason}`];
  const overflowOf = ({ name, largest, read_by: matmul }) =>
    `${name || "An operand"} reaches ${figures(largest)}, and ${matmul} rounds it`;
  const workaround = (words) => words.length > 0 && html("p", {}, "Workaround: ", html("code", {}, words.join(" ")));
  return [
    facts({ Unfused: side(unfused), Fused: side(fused) }),
    titledList("Outputs", outputs.map(verdictOf)),
    against && secondModelDetails(against, select),
    overflow && [titledList("Beyond fp16", overflow.values.map(overflowOf)), workaround(overflow.mend)],
    bisect && [
      html("h3", {}, "Bisection"),
      html("p", {}, culprit
        ? [`Decision ${culprit.decision}, ${culprit.rule}, on `, links(nodesOf(culprit), select)]
        : "No rewrite or fusion causes it."),
      workaround(bisect.mend),
    ],
  ];
}

function overviewDetails(select) {
  const tally = (remarks, key) => [...Map.groupBy(remarks, key)]
    .sort(([, a], [, b]) => b.length - a.length)
    .map(([text, alike]) => html(
      "button", { onclick: () => select(nodesOf(alike[0]).at(-1)) },
      html("span", { class: "faint" }, `${alike.length}× `), text,
    ));
  return [
    html("p", { class: "faint" }, "Click a node, a kernel, a bar or a point. Escape comes back here."),
    data.command === "compare" && comparisonDetails(data.report, select),
    titledList("Not fused", tally(data.refused, reasonText)),
    titledList("Rewrites", tally(data.rewrites, ({ rule }) => rule)),
  ];
}
