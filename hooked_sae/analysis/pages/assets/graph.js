// Controls, keyboard and history. Every change goes through `updateView`, and the page is rendered from `view`.
async function main() {
  const graph = loadGraph(await unpackJson("data"));
  const [plot, axis, panel, slider, errorCheckbox, pinnedCheckbox] = ["plot", "axis", "panel", "slider", "errors", "pinned-only"].map(getElement);
  // A notebook's srcdoc iframe has no URL of its own, and must not add to the notebook's history.
  const hasUrl = location.protocol !== "about:";
  const getNodeElements = () => [...plot.querySelectorAll(".node")];
  const getCurrentId = () => subgraph.selectedId ?? (subgraph.nodes.find((node) => node.id === graph.firstLogit.id) ?? subgraph.nodes[0]).id;
  const getCurrentElement = () => getNodeElements().find((element) => element.dataset.id === getCurrentId());
  let view, subgraph, panelNodeId;

  function renderGraph() {
    subgraph = buildSubgraph(graph, view);
    const markup = renderPlot(graph, subgraph), hadFocus = plot.contains(document.activeElement);
    // Anchor the scroll offset to the right edge, which has the last position and the logits.
    const rightOffset = plot.scrollWidth - plot.clientWidth - plot.scrollLeft;
    axis.innerHTML = renderRoot(AXIS_WIDTH, markup.height, markup.axis);
    plot.innerHTML = renderRoot(markup.width, markup.height, markup.plot);
    plot.scrollLeft = plot.scrollWidth - plot.clientWidth - rightOffset;
    axis.scrollTop = plot.scrollTop;
    for (const element of getNodeElements()) Object.assign(element, { role: "button", ariaPressed: element.dataset.id === subgraph.selectedId });
    getCurrentElement().tabIndex = 0; // The graph is one tab stop.
    if (hadFocus) getCurrentElement().focus({ preventScroll: true });
    getElement("count").textContent = subgraph.summary;
  }

  function renderPage() {
    renderGraph();
    Object.assign(slider, { max: graph.rankedNodes.length, value: view.nodeCount, disabled: view.pinnedOnly });
    Object.assign(errorCheckbox, { checked: view.showErrors, disabled: view.pinnedOnly });
    pinnedCheckbox.checked = view.pinnedOnly;
    getElement("link").value = formatView(view);
    const node = subgraph.nodesById.get(view.selectedId ?? getCurrentId());
    const focusedId = panel.contains(document.activeElement) ? document.activeElement.id : null;
    panel.replaceChildren(...createPanelContent(graph, view, subgraph.nodesById, node, actions));
    if (focusedId !== null) (getElement(focusedId) ?? panel).focus({ preventScroll: true });
    if (node.id === panelNodeId) return;
    [panelNodeId, panel.scrollTop] = [node.id, 0];
    getCurrentElement().scrollIntoView({ block: "nearest", inline: "nearest" });
  }

  function loadView() {
    const parsed = parseView(graph, location.hash || graph.initial_view);
    view = parsed.view;
    getElement("notice").textContent = parsed.invalidParameters.length ? `Ignored in the link, as invalid for this graph: ${parsed.invalidParameters.join(", ")}` : "";
    renderPage();
  }

  function updateView(changes, render = renderPage) {
    // Parsing drops the selection of a group that no longer exists.
    view = parseView(graph, formatView({ ...view, ...changes })).view;
    const fragment = formatView(view);
    if (hasUrl && fragment !== location.hash) history.pushState(null, "", fragment);
    render();
  }

  // A text field commits when a click or Tab leaves it. Rendering then would remove that event's target.
  let isPointerDown = false;
  addEventListener("pointerdown", () => { isPointerDown = true; }, true);
  for (const type of ["pointerup", "pointercancel", "keydown"]) addEventListener(type, () => { isPointerDown = false; }, true);
  const scheduleRender = () => setTimeout(() => (isPointerDown ? scheduleRender() : renderPage()));

  const setOrDelete = (map, key, value) => (value ? map.set(key, value) : map.delete(key));
  const actions = {
    selectNode: (selectedId) => updateView({ selectedId }),
    togglePin(id) {
      if (graph.nodes.has(id) && !view.pinnedIds.delete(id)) view.pinnedIds.add(id);
      updateView();
    },
    setName(id, name) {
      setOrDelete(view.names, id, name);
      updateView({}, scheduleRender);
    },
    /** Move a node, or all members of a group, to the group `name`. An empty `name` ungroups. */
    setGroup(node, name) {
      for (const member of getMembers(node)) setOrDelete(view.groupNames, member.id, name);
      updateView(node.members && { selectedId: name ? getGroupId(name) : node.members[0].id }, scheduleRender);
    },
  };

  function followEdge(nearEnd, farEnd) {
    const [edge] = subgraph.edges.filter((candidate) => candidate[nearEnd] === getCurrentId()).sort((a, b) => b.influence - a.influence);
    if (edge) actions.selectNode(edge[farEnd]);
  }

  function selectAdjacentNode(step) {
    const elements = getNodeElements();
    actions.selectNode(elements.at((elements.indexOf(getCurrentElement()) + step) % elements.length).dataset.id);
  }

  const keyHandlers = {
    ArrowDown: () => followEdge("target", "source"),
    ArrowUp: () => followEdge("source", "target"),
    ArrowLeft: () => selectAdjacentNode(-1),
    ArrowRight: () => selectAdjacentNode(1),
    Enter: () => panel.querySelector(".lists button")?.focus(),
    Escape: () => actions.selectNode(null),
    p: () => actions.togglePin(getCurrentId()),
  };
  plot.addEventListener("keydown", (event) => {
    if (!Object.hasOwn(keyHandlers, event.key) || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    keyHandlers[event.key]();
  });
  panel.addEventListener("keydown", (event) => event.key === "Escape" && getCurrentElement().focus());
  plot.addEventListener("click", (event) => {
    const id = event.target.closest(".node")?.dataset.id ?? null;
    if (id && event.shiftKey) actions.togglePin(id);
    else actions.selectNode(id);
    getCurrentElement().focus({ preventScroll: true });
  });
  plot.addEventListener("scroll", () => { axis.scrollTop = plot.scrollTop; });

  slider.addEventListener("input", () => {
    view.nodeCount = slider.valueAsNumber;
    renderGraph();
  });
  slider.addEventListener("change", () => updateView()); // One history entry per drag.
  errorCheckbox.addEventListener("change", () => updateView({ showErrors: errorCheckbox.checked }));
  pinnedCheckbox.addEventListener("change", () => updateView({ pinnedOnly: pinnedCheckbox.checked }));
  getElement("link").addEventListener("focus", (event) => event.target.select());
  getElement("export").addEventListener("click", () => {
    const href = URL.createObjectURL(new Blob([renderSvgDocument(graph, view)], { type: "image/svg+xml" }));
    buildElement("a", { href, download: "graph.svg" }).click();
    URL.revokeObjectURL(href);
  });
  addEventListener("popstate", loadView);

  getElement("legend").prepend(...getLegendEntries().map(([label, icon]) => {
    const entry = buildElement("span", { innerHTML: icon && renderRoot(LEGEND_ICON_WIDTH, 16, icon) });
    entry.append(label);
    return entry;
  }));
  loadView();
}

main();
