// The two graphs, each as a list of items in the order in which they are drawn. An item has an id,
// a label and a note, classes, the ids that it reads, and perhaps a group and a subject to select.

// Adds the model's inputs in front of their first readers, and its outputs at the end.
function withPorts(items, writersOf) {
  const port = (id, { name, type }, from) => ({ id, label: name, note: type, classes: "port", from });
  const unread = new Set(data.model.inputs.keys());
  const all = [];
  for (const item of items) {
    for (const input of item.subject.inputs) {
      if (unread.delete(input)) all.push(port(`i${input}`, data.model.inputs[input], []));
    }
    all.push({ ...item, from: [...item.from, ...item.subject.inputs.map((input) => `i${input}`)] });
  }
  return all.concat(
    data.model.outputs.map((output, i) => port(`o${i}`, output, writersOf(output, i))),
  );
}

// The nodes of one kernel come together, and one that is in no kernel comes before its first reader.
function nodesInKernelOrder() {
  const turns = nodes.map(() => steps.length);
  for (const node of nodes.toReversed()) {
    if (node.home) turns[node.position] = node.home.order;
    for (const source of node.from) turns[source] = Math.min(turns[source], turns[node.position]);
  }
  const turnOf = (node) => turns[node.position] - (node.home ? 0 : 0.5);
  return nodes.toSorted((a, b) => turnOf(a) - turnOf(b));
}

function graphBefore() {
  // Like an initializer, a Constant is not drawn.
  const isDrawn = (node) => node.operator !== "Constant";
  const idsOf = (positions) => positions.map((i) => nodes[i]).filter(isDrawn).map(({ id }) => id);
  const items = nodesInKernelOrder().filter(isDrawn).map((node) => ({
    id: node.id,
    label: node.operator,
    note: node.name,
    classes: [
      node.home?.emitter ?? "free",
      culprit?.positions.includes(node.position) ? "culprit" : "",
    ].join(" "),
    from: idsOf(node.from),
    group: node.home,
    subject: node,
  }));
  return withPorts(items, (output) => idsOf(output.from));
}

function graphAfter() {
  const items = steps.map((step) => ({
    id: step.id,
    label: step.title,
    note: [counted(step.nodes.length, "node"), timeText(step.us)]
      .join(", "),
    classes: `step ${step.emitter}`,
    from: step.from.map((order) => steps[order].id),
    subject: step,
  }));
  const writersOf = (_, i) => steps.filter((step) => step.outputs.includes(i)).map(({ id }) => id);
  return withPorts(items, writersOf);
}
