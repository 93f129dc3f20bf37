// The report's data, with each node, step and remark linked to the others. A step is a kernel.

const data = JSON.parse(byId("data").textContent);
const isMeasured = data.command === "profile";
const hasCeilings = !isMeasured || data.report.ceilings !== null;

const nodes = data.model.nodes.map((node, position) => ({
  ...node, id: `n${position}`, position, steps: [], rewrites: [], refused: [],
}));
const nodesOf = (entry) => entry.positions.map((position) => nodes[position]);

const steps = data.flow.map((flow, order) => {
  const own = data.kernels[order];
  const measured = isMeasured ? data.report.kernels[order] : {};
  return {
    ...measured, ...own, ...flow,
    id: `s${order}`, order, nodes: nodesOf(own),
    title: `${own.number} ${own.name}`,
    us: measured.time_us ?? own.predicted_us,
  };
});
const sourceOf = (kernel) => steps[kernel.like - 1].source;
const totalUs = steps.reduce((sum, kernel) => sum + kernel.us, 0);

for (const step of steps) for (const node of step.nodes) node.steps.push(step);
for (const list of ["rewrites", "refused"]) {
  for (const remark of data[list]) for (const node of nodesOf(remark)) node[list].push(remark);
}

// A node may have a part in several steps. A matmul is drawn with the one that multiplies.
for (const node of nodes) {
  const multiplies = /MatMul|Gemm|Conv|Einsum|Attention/.test(node.operator);
  node.home = node.steps.find((step) => multiplies && step.flops > 0) ?? node.steps[0];
}

// The kernels that play one part in repeated layers, the slowest part first.
const parts = [...Map.groupBy(steps, (kernel) => kernel.like).values()]
  .map((alike) => ({ alike, us: alike.reduce((sum, kernel) => sum + kernel.us, 0) }))
  .sort((a, b) => b.us - a.us);

const culprit = data.report.bisect?.culprit;
