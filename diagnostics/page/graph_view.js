// Draws a graph in parts, each laid out only when it comes into view, so that a large model opens as
// quickly as a small one. What a part reads from another is a small item that leads there.

const PART = { least: 60, most: 140 };
const MOST_LINKS_ELSEWHERE = 6; // For one item.
const ITEM_HEIGHT = 34;
const MARGIN = 14;
const GROUP_MARGIN = 12;

// Cuts between groups, where the fewest values are alive.
function cutIntoParts(items) {
  const lastRead = new Map();
  items.forEach((item, place) => item.from.forEach((id) => lastRead.set(id, place)));
  const ending = new Array(items.length).fill(0);
  let alive = 0;
  const aliveAfter = items.map((item, place) => {
    if (lastRead.get(item.id) > place) {
      ++alive;
      ++ending[lastRead.get(item.id)];
    }
    alive -= ending[place];
    return alive + (item.group && item.group === items[place + 1]?.group ? items.length : 0);
  });
  const cut = [];
  for (let start = 0, end; start < items.length; start = end) {
    const choices = aliveAfter.slice(start + PART.least, start + PART.most);
    end = start + PART.most >= items.length
      ? items.length
      : start + PART.least + choices.indexOf(Math.min(...choices)) + 1;
    cut.push(items.slice(start, end));
  }
  return cut;
}

function boxOf(item) {
  const label = shortened(item.label, 40);
  const note = shortened(item.note, 26);
  const width = Math.max(7.8 * label.length, 6 * note.length) + 16;
  return { v: item.id, item, label, note, width, height: ITEM_HEIGHT, parent: item.group?.id };
}

function curveThrough([first, ...rest]) {
  const legs = rest.slice(0, -1).map((point, i) => {
    const next = rest[i + 1];
    return `Q${point.x},${point.y} ${(point.x + next.x) / 2},${(point.y + next.y) / 2}`;
  });
  return `M${first.x},${first.y}${legs.join("")}L${rest.at(-1).x},${rest.at(-1).y}`;
}

function frameOf({ x, y, width, height }) {
  return svg("rect", { x: x - width / 2, y: y - height / 2, width, height, rx: 6 });
}

// The box around boxes and points.
function boundsOf(shapes, margin) {
  const span = (centre, size) => {
    const reach = (sign) => shapes.reduce(
      (most, one) => Math.max(most, sign * one[centre] + (one[size] ?? 0) / 2), -Infinity);
    return { [centre]: (reach(1) - reach(-1)) / 2, [size]: reach(1) + reach(-1) + 2 * margin };
  };
  return { ...span("x", "width"), ...span("y", "height") };
}

class GraphView {
  #pane;
  #items;
  #parts;
  #select;
  #drawn = new Map();
  #marks = { chosen: null, marked: new Set() };

  constructor(pane, items, select) {
    this.#items = new Map(items.map((item) => [item.id, item]));
    this.#pane = pane;
    this.#select = select;
    this.#parts = cutIntoParts(items).map((own) => ({
      ids: new Set(own.map(({ id }) => id)),
      element: html("div", { class: "part", style: `height: ${own.length * 1.5 * ITEM_HEIGHT}px` }),
    }));
    pane.append(...this.#parts.map(({ element }) => element));
    for (const part of this.#parts) {
      const draw = (entries) => entries.at(-1).isIntersecting && this.#draw(part);
      new IntersectionObserver(draw, { root: pane, rootMargin: "400px" }).observe(part.element);
    }
  }

  mark(chosen, marked) {
    this.#marks = { chosen, marked: new Set(marked) };
    this.#showMarks();
  }

  // A drawing fits its pane, unless it is zoomed until its text is readable. Returns whether it moved.
  zoom(isZoomed) {
    const height = this.#pane.scrollHeight;
    const place = this.#pane.scrollTop / height;
    this.#pane.classList.toggle("zoomed", isZoomed);
    if (this.#pane.scrollHeight === height) return false;
    this.#pane.scrollTop = place * this.#pane.scrollHeight;
    return true;
  }

  reveal(id) {
    const place = this.#parts.findIndex(({ ids }) => ids.has(id));
    if (place < 0) return;
    // A neighbour that was drawn later would push the item out of view.
    this.#parts.slice(Math.max(place - 1, 0), place + 2).forEach((part) => this.#draw(part));
    // Firefox's scrollIntoView goes to the corner of the whole drawing.
    const [to, from] = [this.#drawn.get(id), this.#pane].map((one) => one.getBoundingClientRect());
    this.#pane.scrollBy(
      to.x + to.width / 2 - (from.x + from.width / 2),
      to.y + to.height / 2 - (from.y + from.height / 2),
    );
  }

  #showMarks() {
    for (const [id, element] of this.#drawn) {
      element.classList.toggle("chosen", id === this.#marks.chosen);
      element.classList.toggle("marked", this.#marks.marked.has(id));
    }
  }

  #layOut({ ids }) {
    const boxes = new Map([...ids].map((id) => [id, boxOf(this.#items.get(id))]));
    const edges = [];
    for (const id of ids) {
      const { from } = this.#items.get(id);
      const elsewhere = from.filter((source) => !ids.has(source)).slice(0, MOST_LINKS_ELSEWHERE);
      for (const source of elsewhere) {
        const { label, note } = this.#items.get(source);
        boxes.set(source, boxOf({ id: source, label: `↑ ${label}`, note, classes: "elsewhere" }));
      }
      edges.push(...from.filter((source) => boxes.has(source)).map((v) => ({ v, w: id })));
    }
    const groups = [...new Set([...boxes.values()].map(({ item }) => item.group))]
      .filter(Boolean)
      .map((step) => ({ v: step.id, step }));
    const spacing = { ranksep: groups.length > 0 ? 12 : 22, nodesep: 14, edgesep: 14 };
    try {
      dagre.layout([...groups, ...boxes.values()], edges, spacing, {});
    } catch {
      // It trips over the borders of some groups. Without those, frames may overlap.
      for (const box of boxes.values()) delete box.parent;
      dagre.layout([...boxes.values()], edges, { ...spacing, ranksep: 3 * GROUP_MARGIN }, {});
    }
    // The layout leaves a group much wider than its members.
    for (const group of groups) {
      const members = [...boxes.values()].filter(({ item }) => item.group === group.step);
      Object.assign(group, boundsOf(members, GROUP_MARGIN));
    }
    return { boxes: [...boxes.values()], groups, edges };
  }

  #drawBox(box) {
    const { item, x, y } = box;
    const onclick = () => (item.subject ? this.#select(item.subject, this) : this.reveal(item.id));
    const element = svg(
      "g", { class: `item ${item.classes}`, onclick },
      svg("title", {}, `${item.label}\n${item.note}`),
      frameOf(box),
      svg("text", { class: "label", x, y: y - 2 }, box.label),
      svg("text", { class: "faint", x, y: y + 11 }, box.note),
    );
    if (item === this.#items.get(item.id)) this.#drawn.set(item.id, element);
    return element;
  }

  #drawGroup(group) {
    const { step, x, y, width, height } = group;
    return svg(
      "g", { class: `group ${step.emitter}`, onclick: () => this.#select(step, this) },
      svg("title", {}, step.title),
      frameOf(group),
      svg("text", { x: x - width / 2 + 4, y: y - height / 2 + 10 }, String(step.number)),
    );
  }

  #draw(part) {
    if (part.element.firstChild) return;
    const { boxes, groups, edges } = this.#layOut(part);
    const all = [...boxes, ...groups, ...edges.flatMap(({ points }) => points)];
    const { x, y, width, height } = boundsOf(all, MARGIN);
    part.element.style.height = "";
    const style = `--width: ${width}px`;
    part.element.append(svg(
      "svg", { style, viewBox: `${x - width / 2} ${y - height / 2} ${width} ${height}` },
      groups.map((group) => this.#drawGroup(group)),
      edges.map(({ points }) => svg("path", { class: "edge", d: curveThrough(points) })),
      boxes.map((box) => this.#drawBox(box)),
    ));
    this.#showMarks();
  }
}
