// Layout and SVG markup, for the page and for `Graph.save`. Uses no browser APIs.
// Labels are monospace, so their widths are known without font metrics.
const FONT_FAMILY = "Menlo, Consolas, 'DejaVu Sans Mono', monospace", FONT_SIZE = 11, CHARACTER_WIDTH = 6.7;
const MARKER_RADIUS = 5, NODE_OFFSET_X = 13, LINE_HEIGHT = 17, LAYER_GAP = 26, MARGIN = 14, AXIS_WIDTH = 52;
const MAX_CAPTION_LENGTH = 20, MAX_NAME_LENGTH = 48, EDGE_CLEARANCE = 8, ARROW_LENGTH = 6;
const COLORS = { positive: "#3282e6", negative: "#e1465a", latent: "#f0821e", group: "#8e5bd0", muted: "#7a818a", text: "#1c2128" };

const escapeXml = (text) => String(text).replace(/[&<>"]/g, (character) => `&#${character.charCodeAt(0)};`);
const roundCoordinate = (value) => Math.round(value * 100) / 100;
const measureText = (text) => CHARACTER_WIDTH * sumBy([...text], (character) => (/[\0-\u052f‘-…←-↵−␣]/.test(character) ? 1 : 2));
const truncateText = (text, length) => ([...text].length > length ? `${[...text].slice(0, length - 1).join("")}…` : text);

/** Return an element's markup. `children` must be markup already. */
function renderTag(tag, attributes, ...children) {
  const pairs = Object.entries(attributes).map(([name, value]) => ` ${name}="${escapeXml(typeof value === "number" ? roundCoordinate(value) : value)}"`);
  return `<${tag}${pairs.join("")}>${children.join("")}</${tag}>`;
}

const renderText = (x, y, text, attributes) => renderTag("text", { x, y: y + 4, fill: "currentColor", "xml:space": "preserve", ...attributes }, escapeXml(text));
const renderRoot = (width, height, ...children) => renderTag(
  "svg", { xmlns: "http://www.w3.org/2000/svg", width, height, viewBox: `0 0 ${width} ${height}`, color: COLORS.text, "font-family": FONT_FAMILY, "font-size": FONT_SIZE }, ...children,
);

/**
 * Assign each node a box: its marker's centre (x, y) and its label's lines and bounds.
 * Rows are layers and columns are positions. The nodes of one cell lie on a diagonal, and the
 * logits on one line, so no marker is directly above another of its layer.
 */
function computeLayout(graph, nodes) {
  const boxes = new Map(nodes.map((node) => {
    const isCaption = node.kind === "latent" && node.label === node.caption;
    const label = truncateText(node.label, isCaption ? MAX_CAPTION_LENGTH : MAX_NAME_LENGTH);
    const lines = node.kind === "logit" ? [label, node.subtitle] : [node.members ? `${label} (${node.members.length})` : label];
    return [node.id, { node, lines, width: Math.max(...lines.map(measureText)) + 4 }];
  }));
  const allBoxes = [...boxes.values()].sort((a, b) => b.node.influence - a.node.influence);
  const logitBoxes = allBoxes.filter((box) => box.node.kind === "logit");
  const columns = Map.groupBy(allBoxes.filter((box) => box.node.kind !== "logit"), (box) => box.node.position);
  let right = MARGIN;
  for (const position of [...columns.keys()].sort((a, b) => a - b)) {
    const column = columns.get(position), tokenBox = column.find((box) => box.node.kind === "token");
    const x = right + Math.max(tokenBox.width / 2, MARKER_RADIUS);
    for (const cell of Map.groupBy(column, (box) => box.node.layer).values()) {
      cell.forEach((box, lineIndex) => Object.assign(box, { lineIndex, x: x + lineIndex * NODE_OFFSET_X, left: x + lineIndex * NODE_OFFSET_X + MARKER_RADIUS + 4 }));
    }
    tokenBox.left = x - tokenBox.width / 2;
    right = Math.max(...column.map((box) => Math.max(box.left + box.width, box.x + MARKER_RADIUS))) + 8;
  }
  const width = Math.ceil(Math.max(right, MARGIN + sumBy(logitBoxes, (box) => box.width + 8)) + MARGIN / 2);
  // The most probable logit is rightmost, above the last position.
  right = width - MARGIN / 2;
  for (const box of logitBoxes) {
    right -= box.width + 8;
    Object.assign(box, { lineIndex: 2, left: right, x: right + box.width / 2 });
  }
  const rows = [], boxesByLayer = Map.groupBy(allBoxes, (box) => box.node.layer);
  let top = 0;
  for (let layer = graph.layer_count; layer >= -1; layer--) {
    const rowBoxes = boxesByLayer.get(layer) ?? [], isLogitRow = layer === graph.layer_count;
    const lineCount = layer < 0 ? 2 : Math.max(0, ...rowBoxes.map((box) => box.lineIndex + 1));
    for (const box of rowBoxes) {
      box.y = top + (isLogitRow ? 6 : LAYER_GAP / 2) + (box.lineIndex + 0.5) * LINE_HEIGHT;
      box.labelY = box.y + LINE_HEIGHT * (isLogitRow ? -2 : layer < 0 ? 1 : 0);
    }
    const height = rowBoxes.length ? lineCount * LINE_HEIGHT + LAYER_GAP : LINE_HEIGHT;
    rows.push({ label: layer < 0 ? "Tokens" : isLogitRow ? "Logits" : `L${layer}`, top, height });
    top += height;
  }
  return { boxes, rows, width, height: top };
}

// Horizontal offsets of an edge's two control points, from least to most curved.
const CONTROL_OFFSETS = [0, -16, 16, -36, 36, -64, 64, -110, 110]
  .flatMap((first, _, offsets) => offsets.map((second) => [first, second]))
  .sort((a, b) => Math.hypot(...a) - Math.hypot(...b));

/** Return the points of the least curved cubic Bézier that avoids the other markers, or else the most distant. */
function routeEdge(source, target, boxes, width) {
  const deltaY = target.y - source.y;
  if (!deltaY) return [[source.x, source.y], [source.x, source.y - LAYER_GAP], [target.x, target.y - LAYER_GAP], [target.x, target.y]];
  // y is linear in t, so each marker is compared with the curve at one value of t.
  const obstacles = boxes.filter((box) => (box.y - source.y) * (box.y - target.y) < 0);
  let best = { clearance: -1 };
  for (const [sourceOffset, targetOffset] of CONTROL_OFFSETS) {
    const x0 = source.x, x1 = x0 + sourceOffset, x3 = target.x, x2 = x3 + targetOffset;
    if (Math.min(x1, x2) < -MARGIN || Math.max(x1, x2) > width) continue;
    let clearance = EDGE_CLEARANCE;
    for (const box of obstacles) {
      const t = (box.y - source.y) / deltaY, s = 1 - t;
      const x = s * s * (s * x0 + 3 * t * x1) + t * t * (3 * s * x2 + t * x3);
      const slope = 3 * (s * s * (x1 - x0) + 2 * s * t * (x2 - x1) + t * t * (x3 - x2)) / deltaY;
      clearance = Math.min(clearance, Math.abs(x - box.x) / Math.sqrt(1 + slope * slope));
      if (clearance <= best.clearance) break;
    }
    if (clearance > best.clearance) best = { clearance, xs: [x0, x1, x2, x3] };
    if (clearance === EDGE_CLEARANCE) break;
  }
  return best.xs.map((x, index) => [x, source.y + index * deltaY / 3]);
}

/** Return the part of a cubic Bézier from its start to `t`, by de Casteljau's algorithm. */
function splitCurve(points, t) {
  if (!points.length) return [];
  return [points[0], ...splitCurve(points.slice(1).map((point, index) => point.map((value, axis) => t * value + (1 - t) * points[index][axis])), t)];
}

/** Render a curve that ends in an arrowhead on the boundary of the marker at its last point. */
function renderArrow(points, weight, strokeWidth, attributes) {
  const [endX, endY] = points[3], length = ARROW_LENGTH + strokeWidth / 2, tipDistance = MARKER_RADIUS + 1;
  let low = 0, high = 1;
  for (let step = 0; step < 12; step++) {
    const middle = (low + high) / 2, [x, y] = splitCurve(points, middle)[3];
    if (Math.hypot(x - endX, y - endY) > tipDistance + length) low = middle;
    else high = middle;
  }
  const curve = splitCurve(points, low), [x, y] = curve[3], distance = Math.hypot(endX - x, endY - y);
  const unitX = (endX - x) / distance, unitY = (endY - y) / distance, halfWidth = 2 + strokeWidth / 2;
  const corners = [[endX - tipDistance * unitX, endY - tipDistance * unitY], [x - halfWidth * unitY, y + halfWidth * unitX], [x + halfWidth * unitY, y - halfWidth * unitX]];
  const formatPoints = (list) => list.map((point) => point.map(roundCoordinate).join(",")).join(" "), color = weight < 0 ? COLORS.negative : COLORS.positive;
  const path = { d: `M${formatPoints(curve.slice(0, 1))}C${formatPoints(curve.slice(1))}`, fill: "none", stroke: color, "stroke-width": strokeWidth };
  return renderTag("g", attributes, renderTag("path", path), renderTag("polygon", { points: formatPoints(corners), fill: color }));
}

function renderMarker(kind, x, y, isPinned) {
  const r = MARKER_RADIUS, fill = { latent: COLORS.latent, group: COLORS.group, error: "#c9cdd2" }[kind] ?? COLORS.muted;
  const style = { class: "marker", fill, stroke: isPinned ? "currentColor" : kind === "error" ? COLORS.muted : fill, "stroke-width": isPinned ? 2 : 1 };
  if (kind === "error") return renderTag("path", { d: `M${roundCoordinate(x)} ${y - r}l${r} ${r}l${-r} ${r}l${-r} ${-r}z`, ...style });
  if (kind === "latent" || kind === "group") return renderTag("circle", { cx: x, cy: y, r, ...style });
  return renderTag("rect", { x: x - r + 1, y: y - r + 1, width: 2 * r - 2, height: 2 * r - 2, ...style });
}

function renderNode({ node, lines, x, y, left, labelY, width }, subgraph) {
  const isPinned = subgraph.pinnedIds.has(node.id), isSelected = node.id === subgraph.selectedId;
  const labels = lines.map((line, index) => renderText(left + width / 2, labelY + index * (LINE_HEIGHT - 3), line, {
    "text-anchor": "middle", "font-weight": !index && (isPinned || isSelected) ? "bold" : "normal", fill: index || node.kind === "error" ? COLORS.muted : "currentColor",
  }));
  return renderTag(
    "g", { class: `node ${node.kind}${isPinned ? " pinned" : ""}`, "data-id": node.id },
    renderTag("title", {}, escapeXml(`${describeNode(node)}: ${node.label}`)),
    renderTag("rect", { class: "background", x: left, y: labelY - 7, width, height: 14 * lines.length, rx: 3, fill: "#fff", "fill-opacity": 0.72 }),
    renderTag("circle", { class: "ring", cx: x, cy: y, r: MARKER_RADIUS + 3, fill: "none", stroke: isSelected ? "currentColor" : "none" }),
    renderMarker(node.kind, x, y, isPinned), ...labels,
  );
}

/** Return the markup of the layer axis and of the plot, which have the same height. */
function renderPlot(graph, subgraph) {
  const { boxes, rows, width, height } = computeLayout(graph, subgraph.nodes), { edges, highlightedEdges } = subgraph;
  const orderedBoxes = [...boxes.values()].sort((a, b) => b.node.layer - a.node.layer || a.x - b.x);
  const maxInfluence = edges.reduce((maximum, edge) => Math.max(maximum, edge.influence), 0) || 1;
  const arrows = edges.toSorted((a, b) => highlightedEdges.has(a) - highlightedEdges.has(b) || a.influence - b.influence).map((edge) => {
    const strength = Math.sqrt(edge.influence / maxInfluence), isHighlighted = highlightedEdges.has(edge);
    const opacity = isHighlighted ? 0.9 : (subgraph.selectedId ? 0.4 : 1) * (0.14 + 0.5 * strength);
    const attributes = { class: isHighlighted ? "edge highlighted" : "edge", opacity, "data-source": edge.source, "data-target": edge.target, "data-weight": edge.weight.toPrecision(4) };
    return renderArrow(routeEdge(boxes.get(edge.source), boxes.get(edge.target), orderedBoxes, width), edge.weight, 0.6 + 2.6 * strength, attributes);
  });
  const gridLines = rows.slice(1).map((row) => renderTag("path", { d: `M0 ${row.top}H${width}`, stroke: COLORS.muted, "stroke-opacity": 0.16 }));
  const axis = rows.map((row) => renderText(8, row.top + row.height / 2, row.label, { fill: COLORS.muted })).join("");
  return { width, height, axis, plot: [...gridLines, ...arrows, ...orderedBoxes.map((box) => renderNode(box, subgraph))].join("") };
}

const LEGEND_ICON_WIDTH = 26;

/** Return the legend as pairs of a label and an icon's markup, centred on y = 8. */
function getLegendEntries() {
  const renderEdgeIcon = (weight) => renderArrow([[8, 8], [14, 8], [20, 8], [28, 8]], weight, 2, {});
  const markers = [["token or logit", "token"], ["latent", "latent"], ["transcoder error", "error"], ["group", "group"], ["pinned", "latent", true]];
  return [
    ...markers.map(([label, kind, isPinned]) => [label, renderMarker(kind, 16, 8, isPinned)]),
    ["positive", renderEdgeIcon(1)], ["negative (width: influence)", renderEdgeIcon(-1)],
    ["“a → b”: fires most on a, promotes b", ""],
  ];
}

/** Return a standalone SVG document of `view`, with the heading and the legend. */
function renderSvgDocument(graph, view) {
  const subgraph = buildSubgraph(graph, view), { axis, plot, ...size } = renderPlot(graph, subgraph);
  const captions = [graph.title, graph.summary, `Shown: ${subgraph.summary}`], plotTop = 10 + captions.length * LINE_HEIGHT;
  const width = Math.ceil(Math.max(AXIS_WIDTH + size.width, ...captions.map((caption) => measureText(caption) + 16)));
  const translate = (x, y, ...children) => renderTag("g", { transform: `translate(${roundCoordinate(x)} ${y})` }, ...children);
  let x = 0, y = plotTop + size.height;
  const legend = getLegendEntries().map(([label, icon]) => {
    const labelX = icon ? LEGEND_ICON_WIDTH : 8, entryWidth = labelX + measureText(label) + 8;
    if (x + entryWidth > width) [x, y] = [0, y + LINE_HEIGHT];
    x += entryWidth;
    return translate(x - entryWidth, y, icon, renderText(labelX, 8, label));
  });
  const height = y + LINE_HEIGHT + 6;
  return graph.svg_prefix + renderRoot(
    width, height, renderTag("title", {}, escapeXml(graph.title)), renderTag("rect", { width, height, fill: "#fff" }),
    ...captions.map((caption, index) => renderText(8, 14 + index * LINE_HEIGHT, caption, index ? { fill: COLORS.muted } : { "font-weight": "bold" })),
    translate(0, plotTop, axis), translate(AXIS_WIDTH, plotTop, plot), renderTag("g", { class: "legend" }, ...legend),
  );
}

/** The entry point for graph_page.py. Takes and returns JSON. */
function exportSvg(json) {
  const graph = loadGraph(JSON.parse(json)), { view, invalidParameters } = parseView(graph, graph.initial_view);
  return JSON.stringify({ svg: renderSvgDocument(graph, view), invalid_parameters: invalidParameters });
}
