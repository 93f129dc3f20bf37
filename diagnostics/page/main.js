// Puts the report together, and keeps its panes on one selection.

const before = new GraphView(byId("before"), graphBefore(), select);
const after = new GraphView(byId("after"), graphAfter(), select);

function show(id, content) {
  byId(id).replaceChildren();
  filled(byId(id), {}, [content]).scrollTop = 0;
}

// Takes a node, a step or nothing. The view that was clicked stays where it is, unless it grows.
function select(subject, clicked) {
  const isStep = steps.includes(subject);
  const node = isStep ? undefined : subject;
  const step = isStep ? subject : node?.home;
  before.mark(node?.id, step?.nodes.map(({ id }) => id));
  after.mark(step?.id, node?.steps.map(({ id }) => id));
  const first = node ?? step?.nodes.find(({ home }) => home === step) ?? step?.nodes[0];
  for (const [view, id] of [[before, first?.id], [after, step?.id]]) {
    if (view.zoom(Boolean(subject)) || view !== clicked) view.reveal(id);
  }
  if (!subject) show("details", overviewDetails(select));
  else show("details", isStep ? stepDetails(step, select) : nodeDetails(node, select));
}

// Asking again goes on to the next match.
let lastSearch = {};
function find(event) {
  event.preventDefault();
  const { text, found } = event.target.elements;
  const wanted = text.value.trim().toLowerCase();
  const isExact = (node) => Number(node.name.toLowerCase() === wanted);
  const matches = nodes
    .filter((node) => `${node.name} ${node.operator}`.toLowerCase().includes(wanted))
    .sort((a, b) => isExact(b) - isExact(a));
  const turn = lastSearch.wanted === wanted ? (lastSearch.turn + 1) % matches.length : 0;
  lastSearch = { wanted, turn };
  found.value = matches.length > 0 ? `${turn + 1} of ${matches.length}` : "no such node";
  select(matches[turn]);
}

function summary() {
  const { device = data.target, verdict } = data.report;
  const change = `${counted(nodes.length, "node")} became ${counted(steps.length, "kernel")}`;
  return [
    `opfuse ${data.command} on ${device}: ${change}`,
    isMeasured && `, which take ${timeText(data.report.time_us)}`,
    verdict && ["; ", html("span", { class: verdict }, verdict)],
  ];
}

function timesTitle() {
  if (!isMeasured) return `Predicted time on ${data.target}`;
  return hasCeilings ? "Measured time" : "Time in the reference evaluator, which has no ceilings";
}

document.title = `${data.title}: opfuse ${data.command}`;
show("title", data.title);
show("summary", summary());
show("studies", studies(data.report, select));
show("times-title", timesTitle());
show("times", timeBars(select));
show("roofline", rooflinePlot(select));
show("bandwidth", bandwidthPlot(select));
select();
if (culprit) before.reveal(nodesOf(culprit)[0]?.id);
byId("find").addEventListener("submit", find);
document.addEventListener("keydown", ({ key }) => key === "Escape" && select());
