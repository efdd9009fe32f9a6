// The view state, its URL fragment, and the subgraph that it selects.
// `Graph.save` runs this file and graph_svg.js in QuickJS, so neither may use browser APIs.
const INITIAL_NODE_COUNT = 30, EDGES_PER_NODE = 2, MAX_LISTED_EDGES = 10;

const formatPercent = (fraction) => `${Number((100 * fraction).toPrecision(2))}%`;
const formatSigned = (value) => (value < 0 ? "−" : "+") + (Math.abs(value) >= 0.1 ? Math.abs(value).toFixed(2) : Number(Math.abs(value).toPrecision(2)));
const formatCount = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const sumBy = (items, getValue) => items.reduce((total, item) => total + getValue(item), 0);
const isLatentOrError = (node) => node.kind === "latent" || node.kind === "error";
// Control characters and noncharacters are invalid in XML.
const sanitizeName = (name) => name.toWellFormed().replace(/[\x00-\x1f\ufffe\uffff]/g, " ").trim();

/** Index the data from graph_page.py. Node ids are strings, so that groups can have ids too. */
function loadGraph(data) {
  const nodes = new Map(data.nodes.map((node) => [node.id, node]));
  const edges = data.nodes.flatMap((target) => target.sources.map((source, index) => {
    const weight = target.weights[index];
    return { source: String(source), target: target.id, weight, influence: target.influence * Math.abs(weight) / target.input_magnitude };
  }));
  const rankedNodes = data.nodes.filter(isLatentOrError).sort((a, b) => b.influence - a.influence);
  return { ...data, nodes, edges, rankedNodes, firstLogit: data.nodes.find((node) => node.kind === "logit") };
}

/** Parse a URL or its fragment. `invalidParameters` lists the parameters that do not apply to `graph`. */
function parseView(graph, url) {
  const view = {
    nodeCount: Math.min(INITIAL_NODE_COUNT, graph.rankedNodes.length), showErrors: true, pinnedOnly: false,
    selectedId: null, pinnedIds: new Set(), names: new Map(), groupNames: new Map(),
  };
  const applyParameter = (key, value) => {
    const [, idList, text = ""] = value.match(/^([^:]*)(?::(.*))?$/s), ids = idList.split(","), name = sanitizeName(text);
    const hasNodes = ids.every((id) => graph.nodes.has(id));
    if (key === "nodes" && /^\d+$/.test(value)) view.nodeCount = Math.min(Number(value), graph.rankedNodes.length);
    else if (key === "errors" && /^[01]$/.test(value)) view.showErrors = value === "1";
    else if (key === "pinned_only" && /^[01]$/.test(value)) view.pinnedOnly = value === "1";
    else if (key === "selected" && (graph.nodes.has(value) || [...view.groupNames.values()].map(getGroupId).includes(value))) view.selectedId = value;
    else if (key === "pinned" && hasNodes) ids.forEach((id) => view.pinnedIds.add(id));
    else if (key === "name" && hasNodes && name) ids.forEach((id) => view.names.set(id, name));
    else if (key === "group" && hasNodes && name && ids.every((id) => isLatentOrError(graph.nodes.get(id)))) ids.forEach((id) => view.groupNames.set(id, name));
    else return false;
    return true;
  };
  const invalidParameters = url.slice(url.indexOf("#") + 1).split("&").filter(Boolean).filter((parameter) => {
    const [key, ...values] = parameter.split("=");
    try {
      return !applyParameter(key, decodeURIComponent(values.join("=")));
    } catch (error) {
      if (error instanceof URIError) return true;
      throw error;
    }
  });
  return { view, invalidParameters };
}

function formatView(view) {
  const parameters = [`nodes=${view.nodeCount}`];
  if (!view.showErrors) parameters.push("errors=0");
  if (view.pinnedOnly) parameters.push("pinned_only=1");
  if (view.pinnedIds.size) parameters.push(`pinned=${[...view.pinnedIds]}`);
  for (const [id, name] of view.names) parameters.push(`name=${id}:${encodeURIComponent(name)}`);
  for (const [name, ids] of getGroupMemberIds(view)) parameters.push(`group=${ids}:${encodeURIComponent(name)}`);
  if (view.selectedId) parameters.push(`selected=${encodeURIComponent(view.selectedId)}`);
  return `#${parameters.join("&")}`;
}

const getGroupId = (name) => `group-${name}`;
const getGroupMemberIds = (view) => Map.groupBy(view.groupNames.keys(), (id) => view.groupNames.get(id));
const getDrawnId = (view, id) => (view.groupNames.has(id) ? getGroupId(view.groupNames.get(id)) : id);
const getMembers = (node) => node.members ?? [node];

/** Return every node by id with its label, and a node per group at its last member's layer and position. */
function resolveNodes(graph, view) {
  const nodes = new Map([...graph.nodes].map(([id, node]) => [id, { ...node, label: view.names.get(id) ?? node.caption }]));
  for (const [name, ids] of getGroupMemberIds(view)) {
    const members = ids.map((id) => nodes.get(id)), getMaximum = (key) => Math.max(...members.map((member) => member[key]));
    const group = { id: getGroupId(name), kind: "group", label: name, members, layer: getMaximum("layer"), position: getMaximum("position") };
    nodes.set(group.id, { ...group, influence: sumBy(members, (member) => member.influence) });
  }
  return nodes;
}

/** Sum the edges whose ends `mapId` maps to the same two nodes, and drop those inside one node. */
function mergeEdges(edges, mapId) {
  const merged = new Map();
  for (const edge of edges) {
    const source = mapId(edge.source), target = mapId(edge.target), key = `${source}\n${target}`;
    if (source === target) continue;
    const { weight = 0, influence = 0, count = 0 } = merged.get(key) ?? {};
    merged.set(key, { source, target, weight: weight + edge.weight, influence: influence + edge.influence, count: count + 1 });
  }
  return [...merged.values()];
}

/** Sort edges that share `nearEnd` by magnitude and keep the largest. Outputs to logits would fill the limit, so are exempt. */
function selectLargestEdges(edges, nodesById, nearEnd) {
  const isExempt = (edge) => nearEnd === "source" && nodesById.get(edge.target).kind === "logit";
  let count = 0;
  return edges.toSorted((a, b) => Math.abs(b.weight) - Math.abs(a.weight)).filter((edge) => isExempt(edge) || count++ < MAX_LISTED_EDGES);
}

/** Return the ids of the nodes to draw, before grouping. */
function selectNodeIds(graph, view) {
  const allNodes = [...graph.nodes.values()], ids = new Set([...view.pinnedIds, ...view.groupNames.keys()]);
  if (graph.nodes.has(view.selectedId)) ids.add(view.selectedId);
  let additions;
  if (view.pinnedOnly) {
    const nodes = [...ids].map((id) => graph.nodes.get(id)), positions = new Set(nodes.filter(isLatentOrError).map((node) => node.position));
    additions = allNodes.filter((node) => node.kind === "token" && positions.has(node.position));
    if (!nodes.some((node) => node.kind === "logit" && view.pinnedIds.has(node.id))) additions.push(graph.firstLogit);
  } else {
    const topNodes = graph.rankedNodes.filter((node) => view.showErrors || node.kind !== "error").slice(0, view.nodeCount);
    additions = [...allNodes.filter((node) => !isLatentOrError(node)), ...topNodes];
  }
  return new Set([...ids, ...additions.map((node) => node.id)]);
}

/** Return the nodes and edges to draw for `view`, and a summary that counts exactly those. */
function buildSubgraph(graph, view) {
  const nodesById = resolveNodes(graph, view), ids = selectNodeIds(graph, view), mapId = (id) => getDrawnId(view, id);
  const selectedId = mapId(view.selectedId), pinnedIds = new Set([...view.pinnedIds, ...view.groupNames.keys()].map(mapId));
  const nodes = [...new Set([...ids].map(mapId))].map((id) => nodesById.get(id));
  const candidates = mergeEdges(graph.edges.filter((edge) => ids.has(edge.source) && ids.has(edge.target)), mapId);
  candidates.sort((a, b) => b.influence - a.influence);
  const getTopEdges = (end) => [...Map.groupBy(candidates, (edge) => edge[end]).values()].map((edges) => edges[0]);
  const getSelectedEdges = (end) => selectLargestEdges(candidates.filter((edge) => edge[end] === selectedId), nodesById, end);
  const pinnedEdges = candidates.filter((edge) => pinnedIds.has(edge.source) && pinnedIds.has(edge.target));
  const highlightedEdges = new Set([...pinnedEdges, ...getSelectedEdges("source"), ...getSelectedEdges("target")]);
  const edgeCount = EDGES_PER_NODE * nodes.filter((node) => node.kind !== "token").length;
  const edges = [...new Set([...candidates.slice(0, edgeCount), ...getTopEdges("source"), ...getTopEdges("target"), ...highlightedEdges])];
  const members = nodes.flatMap(getMembers);
  const counts = ["latent", "error", "token"].map((kind) => formatCount(members.filter((node) => node.kind === kind).length, kind));
  const influenceFraction = sumBy(members, (node) => node.influence_fraction);
  const summary = `${counts.join(", ")}: ${formatPercent(influenceFraction)} of all influence · ${edges.length} of ${formatCount(candidates.length, "edge")}`;
  return { nodesById, nodes, edges, highlightedEdges, pinnedIds, selectedId, summary };
}

/** Return a unique description of a node, such as "Layer 2, latent 7, position 4". */
function describeNode(node) {
  if (node.kind === "group") return `Group of ${formatCount(node.members.length, "node")}`;
  if (node.kind === "logit") return `Logit ${node.caption}`;
  if (node.kind === "token") return `Token “${node.caption}”, position ${node.position}`;
  return `Layer ${node.layer}, ${node.kind === "error" ? "error" : `latent ${node.latent}`}, position ${node.position}`;
}
