// The panel that describes the selected node.
const PREVIEW_EXAMPLE_COUNT = 3;
const buildElement = (tag, properties, ...children) => Object.assign(createElement(tag, ...children), properties);
const createHeading = (...children) => buildElement("div", { className: "hs-heading" }, ...children);
const createWeight = (weight) => buildElement("span", { className: weight < 0 ? "hs-down" : "hs-up" }, formatSigned(weight));

/** Return a list row that selects `node`. Its layer, latent and position make it unique. */
function createNodeRow(node, actions, ...children) {
  const locations = { latent: `L${node.layer}/${node.latent} @${node.position}`, error: `L${node.layer} @${node.position}`, token: `token @${node.position}` };
  const properties = { className: "row", title: `${describeNode(node)}: ${node.label}`, onclick: () => actions.selectNode(node.id) };
  const row = buildElement("button", properties, createElement("i", locations[node.kind] ?? node.kind), createElement("bdi", node.label), ...children);
  row.dataset.id = node.id;
  return row;
}

/** List the largest edges of `node`. `direction` is "input" or "output". A last row sums all others. */
function createEdgeList(graph, view, nodesById, node, direction, actions) {
  const [nearEnd, farEnd] = direction === "input" ? ["target", "source"] : ["source", "target"];
  const members = getMembers(node), memberIds = new Set(members.map((member) => member.id)), getTotal = (key) => sumBy(members, (member) => member[key]);
  const mapId = (id) => (memberIds.has(id) ? node.id : getDrawnId(view, id));
  const edges = selectLargestEdges(mergeEdges(graph.edges.filter((edge) => memberIds.has(edge[nearEnd])), mapId), nodesById, nearEnd);
  const rows = edges.map((edge) => createNodeRow(nodesById.get(edge[farEnd]), actions, createWeight(edge.weight)));
  const remainingCount = getTotal(`${direction}_count`) - sumBy(edges, (edge) => edge.count);
  if (remainingCount) {
    const weight = createWeight(getTotal(`${direction}_sum`) - sumBy(edges, (edge) => edge.weight));
    rows.push(buildElement("div", { className: "row remainder" }, createElement("bdi", formatCount(remainingCount, "other edge")), weight));
  }
  const errorNote = rows.length ? ` · ${formatPercent(getTotal("error_magnitude") / getTotal("input_magnitude"))} from errors` : "";
  return buildElement("div", { id: `${direction}s` }, createHeading(direction === "input" ? `Inputs${errorNote}` : "Outputs"), ...(rows.length ? rows : ["None"]));
}

function createNodeControls(view, node, actions) {
  const createField = (id, placeholder, value, onChange) => (
    buildElement("input", { id, placeholder, value, ariaLabel: placeholder, autocomplete: "off", onchange: (event) => onChange(sanitizeName(event.target.value)) })
  );
  if (node.members) {
    const renameGroup = (name) => actions.setGroup(node, name);
    return [buildElement("button", { id: "ungroup", onclick: () => renameGroup("") }, "Ungroup"), createField("name", "Name", node.label, renameGroup)];
  }
  const isPinned = view.pinnedIds.has(node.id);
  const controls = [
    buildElement("button", { id: "pin", onclick: () => actions.togglePin(node.id) }, isPinned ? "Unpin" : "Pin"),
    createField("name", "Name", view.names.get(node.id) ?? "", (name) => actions.setName(node.id, name)),
  ];
  if (!isLatentOrError(node)) return controls;
  const groupField = createField("group", "Group", view.groupNames.get(node.id) ?? "", (name) => actions.setGroup(node, name));
  groupField.setAttribute("list", "group-names");
  groupField.title = "Nodes with the same group name are drawn as one";
  return [...controls, groupField, buildElement("datalist", { id: "group-names" }, ...[...getGroupMemberIds(view).keys()].map((name) => new Option(name)))];
}

/** Return the elements before and after the edge lists: a preview of the examples, and the card. */
function createLatentDetails({ card, promotes }) {
  if (promotes) {
    const tokens = promotes.flatMap((token) => [buildElement("bdi", { className: "hs-up" }, token), " "]);
    const hint = createElement("p", "To see examples here, trace with the transcoders’ Features, or with --data.");
    return [[createHeading("Promotes"), buildElement("div", { className: "promotes" }, ...tokens)], [hint]];
  }
  const container = buildElement("div", { id: "card", innerHTML: card }); // card.py has escaped all text in a card.
  const examples = [...container.querySelectorAll("details:has(.hs-line)")].slice(0, PREVIEW_EXAMPLE_COUNT).map((example) => example.cloneNode(true));
  return [[buildElement("div", { id: "examples", className: "hs-card" }, ...examples)], [container]];
}

function createPanelContent(graph, view, nodesById, node, actions) {
  const values = isLatentOrError(node) ? [`on “${graph.tokens[node.position]}”`] : [];
  if (node.kind === "logit") values.push(node.subtitle, `value ${formatSigned(node.activation)}`);
  if (node.kind === "latent") values.push(`activation ${Number(node.activation.toPrecision(3))}`);
  if ("activation" in node) values.push(`bias ${formatSigned(node.bias)}`);
  values.push(`${node.members ? "summed " : ""}influence ${formatPercent(node.influence)}`);
  const [preview, details] = node.kind === "latent" ? createLatentDetails(graph.latents[`${node.layer}/${node.latent}`]) : [[], []];
  const memberRows = node.members ? [buildElement("div", { id: "members" }, ...node.members.map((member) => createNodeRow(member, actions)))] : [];
  return [
    createElement("h2", describeNode(node)),
    createElement("p", ...values.flatMap((value) => [" · ", createElement("bdi", value)]).slice(1)),
    buildElement("div", { className: "controls" }, ...createNodeControls(view, node, actions)),
    ...preview, ...memberRows,
    buildElement("div", { className: "lists" }, ...["input", "output"].map((direction) => createEdgeList(graph, view, nodesById, node, direction, actions))),
    ...details,
  ];
}
