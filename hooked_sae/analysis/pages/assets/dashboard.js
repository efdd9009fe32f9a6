const ROW_HEIGHT = 28;
const FILTERS = ["density", "labels", "source"];

function passesFilters(latent, { density, labels, source }) {
  const anyLabel = latent.label || latent.name;
  const labelFilters = { "": true, any: anyLabel, own: latent.label, model: latent.name, none: !anyLabel };
  const hasDensity = density === "fired" ? latent.density > 0 : !density || latent.densityBin === density;
  return hasDensity && (!source || latent.source === source) && labelFilters[labels];
}

// The URL fragment stores the view, as in #12&q=bank&sort=-density. Without a latent index, it is the overview.
function parseUrlState(hash) {
  const [name, ...parameters] = hash.slice(1).split("&");
  const options = new URLSearchParams(parameters.join("&")), sort = options.get("sort") ?? "";
  const getOptionValue = (id) => [...getElement(id).options].find((option) => option.value === options.get(id))?.value ?? "";
  const filters = Object.fromEntries(FILTERS.map((id) => [id, getOptionValue(id)]));
  return { name, q: options.get("q") ?? "", sort: /^-?(id|density|max)$/.test(sort) ? sort : "", ...filters };
}

function formatUrlState({ name, ...options }) {
  const parameters = new URLSearchParams(Object.entries(options).filter(([, value]) => value));
  return `#${name}${parameters.size ? "&" : ""}${parameters}`;
}

// Return the nodes of a row's last cell: the reason for its match, then its label and top tokens.
function createSummary(latent, query) {
  const { reason, word, isLabel, isTopToken } = latent.match ?? {};
  const createLabel = (...children) => Object.assign(createElement("bdi", ...children), { className: "label" });
  const nodes = [], label = latent.label || latent.name;
  if (reason) nodes.push(createElement("i", reason));
  if (word) nodes.push(isLabel ? createLabel(...markText(word, query)) : createElement("bdi", ...markText(word, query)));
  const rest = label && !(isLabel && word === label) ? [...(latent.label ? [] : [createElement("i", "model:")]), createLabel(label)] : [];
  const tokens = [...new Set(splitLines(latent.tokens))].filter((token) => !(isTopToken && token === word));
  rest.push(...tokens.map((token) => createElement("bdi", token)));
  return [...nodes, ...(reason && rest.length ? [createElement("i", "·")] : []), ...rest];
}

async function initializeDashboard() {
  const index = await unpackJson("index");
  const latents = index.latents.map(([density, max, densityText, maxText, densityBin, label, name, tokens, promoted, source], id) => (
    { id, density, max, densityText, maxText, densityBin, label, name, tokens, promoted, source, match: null }
  ));
  const list = getElement("list"), search = getElement("search"), card = getElement("card"), home = getElement("home");
  const buttons = getElement("columns").querySelectorAll("button");
  let view, query, filteredLatents = latents, searchIndexPromise, listUpdatePromise, saveTimer, isTyping = false;
  const getSelectedLatent = () => (/^\d+$/.test(view.name) ? latents[Number(view.name)] : undefined);

  function createRow(latent) {
    const cells = [[latent.id], [latent.densityText], [latent.maxText], createSummary(latent, query)];
    const link = createElement("a", ...cells.map((cell) => createElement("span", ...cell)));
    // Rows are recreated on scroll, so the list element retains the focus.
    Object.assign(link, { id: `row-${latent.id}`, href: formatUrlState({ ...view, name: latent.id }), tabIndex: -1 });
    link.setAttribute("role", "option");
    link.setAttribute("aria-selected", latent === getSelectedLatent());
    return link;
  }

  // The list is virtualized: only rows in the viewport exist, so rendering is independent of the latent count.
  function renderRows(top = list.scrollTop) {
    const rows = getElement("rows"), height = filteredLatents.length * ROW_HEIGHT;
    top = Math.max(0, Math.min(top, height - list.clientHeight));
    const first = Math.floor(top / ROW_HEIGHT), count = Math.ceil(list.clientHeight / ROW_HEIGHT) + 1;
    Object.assign(rows.style, { height: `${height}px`, paddingTop: `${first * ROW_HEIGHT}px` });
    rows.replaceChildren(...filteredLatents.slice(first, first + count).map(createRow));
    if (list.scrollTop !== top) list.scrollTop = top;
  }

  async function filterAndSortLatents() {
    if (search.value !== view.q) search.value = view.q;
    for (const id of FILTERS) getElement(id).value = view[id];
    // The search index is most of the data, so it is decompressed on the first query.
    const words = view.q ? await (searchIndexPromise ??= unpackJson("words")) : null;
    query = words && parseQuery(view.q);
    const counts = query && countExamples(words, query, latents.length);
    for (const latent of latents) latent.match = query ? matchLatent(latent, query, words.highlighted[latent.id], counts[latent.id]) : null;
    // A latent that is requested by its index is first under any filter and sort.
    const isIdMatch = (latent) => latent.match?.rank === 0;
    filteredLatents = latents.filter((latent) => isIdMatch(latent) || ((!query || latent.match) && passesFilters(latent, view)));
    const key = view.sort.replace("-", ""), order = view.sort.startsWith("-") ? -1 : 1;
    if (key) filteredLatents.sort((a, b) => isIdMatch(b) - isIdMatch(a) || order * (a[key] - b[key]));
    else if (query) filteredLatents.sort((a, b) => a.match.rank - b.match.rank || b.match.score - a.match.score);
    for (const button of buttons) button.dataset.order = button.dataset.key === key ? order : "";
    const [matchCount, totalCount] = [filteredLatents, latents].map((group) => group.length.toLocaleString("en"));
    getElement("count").textContent = `${matchCount} of ${totalCount} latents`;
  }

  // A link to a latent or to the overview gains the search, sort and filters. Other links specify their own.
  function updateLinks() {
    for (const link of [home, ...card.querySelectorAll("a")]) {
      const name = (link.dataset.name ??= link.hash.slice(1));
      if (!name.includes("&")) link.href = formatUrlState({ ...view, name });
    }
  }

  // `state` is the view's entry in the history, if it has been shown before.
  async function showCard(state) {
    const name = view.name, latent = getSelectedLatent(), rowOffset = filteredLatents.indexOf(latent) * ROW_HEIGHT;
    const nearestScrollTop = Math.min(rowOffset, Math.max(list.scrollTop, rowOffset + ROW_HEIGHT - list.clientHeight));
    renderRows(state?.listTop ?? (rowOffset < 0 ? list.scrollTop : nearestScrollTop));
    list.setAttribute("aria-activedescendant", `row-${latent?.id}`);
    if (name && !latent) {
      card.replaceChildren(`There is no latent ${name}.`);
      return updateLinks();
    }
    const content = await unpackJson(latent ? `cards-${Math.floor(latent.id / index.block)}` : "overview");
    if (name !== view.name) return;
    card.innerHTML = latent ? content[latent.id % index.block] : content; // Python has escaped all its text.
    updateLinks();
    const match = highlightMatches(card, query);
    card.querySelectorAll("details").forEach((details, i) => (details.open = state?.expanded?.[i] ?? details.open));
    card.scrollTop = state?.cardTop ?? 0;
    const overflow = match && !state ? match.getBoundingClientRect().bottom - card.getBoundingClientRect().bottom : 0;
    if (overflow > 0) card.scrollTop = overflow + card.clientHeight / 2;
    scheduleHistorySave();
  }

  function saveHistoryState() {
    clearTimeout(saveTimer);
    const expanded = [...card.querySelectorAll("details")].map((details) => details.open);
    history.replaceState({ listTop: list.scrollTop, cardTop: card.scrollTop, expanded }, "", formatUrlState(view));
  }

  // Debounced: browsers rate-limit history updates, and scrolling or key repeat would exceed the limit.
  function scheduleHistorySave() {
    clearTimeout(saveTimer);
    saveTimer = setTimeout(saveHistoryState, 100);
  }

  // Apply `change` to the view. Without `replace`, Back returns to the current view.
  function navigateToView(change, { replace = false } = {}) {
    const previous = view, next = { ...view, ...change };
    if (!replace && formatUrlState(next) !== formatUrlState(previous)) {
      saveHistoryState();
      history.pushState(null, "", formatUrlState(next));
    }
    [view, isTyping] = [next, false];
    if (["q", "sort", ...FILTERS].every((key) => next[key] === previous[key])) return showCard();
    listUpdatePromise = filterAndSortLatents().then(() => {
      renderRows(0);
      if (next.name !== previous.name) return showCard();
      updateLinks();
      highlightMatches(card, query);
      saveHistoryState();
    });
  }

  async function restoreView() {
    clearTimeout(saveTimer);
    const state = history.state;
    [view, isTyping] = [parseUrlState(location.hash), false];
    await (listUpdatePromise = filterAndSortLatents());
    await showCard(state);
  }

  // Move from the selected row if it is on screen, and otherwise from the rows that are.
  function moveSelection(key) {
    const pageSize = Math.max(1, Math.floor(list.clientHeight / ROW_HEIGHT)), lastIndex = filteredLatents.length - 1;
    const first = Math.round(list.scrollTop / ROW_HEIGHT), last = Math.round((list.scrollTop + list.clientHeight) / ROW_HEIGHT) - 1;
    const current = filteredLatents.indexOf(getSelectedLatent()), isVisible = current >= first && current <= last;
    const origin = isVisible ? current : first, step = isVisible ? 1 : 0;
    const target = { ArrowDown: origin + step, ArrowUp: origin - step, PageDown: origin + pageSize, PageUp: origin - pageSize, Home: 0, End: lastIndex }[key];
    const latent = filteredLatents[Math.max(0, Math.min(target, lastIndex))];
    if (latent) navigateToView({ name: String(latent.id) }, { replace: view.name !== "" });
  }

  for (const button of buttons) {
    const key = button.dataset.key, sortCycle = key === "id" ? ["id", "-id", ""] : [`-${key}`, key, ""];
    button.addEventListener("click", () => navigateToView({ sort: sortCycle[view.sort ? sortCycle.indexOf(view.sort) + 1 : 0] }));
  }
  for (const id of FILTERS) getElement(id).addEventListener("change", () => navigateToView({ [id]: getElement(id).value }));
  for (const pane of [list, card, home]) {
    pane.addEventListener("click", (event) => {
      const link = event.target.closest("a");
      if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
      event.preventDefault();
      pane.focus({ preventScroll: true }); // The link is about to be replaced.
      navigateToView(parseUrlState(link.hash));
    });
  }
  addEventListener("keydown", async (event) => {
    if (card.contains(event.target) || event.target.matches("select") || event.isComposing) return;
    // In the search box, Home and End move the caret.
    const isMove = /^(Arrow|Page)(Up|Down)$/.test(event.key) || (/^(Home|End)$/.test(event.key) && event.target !== search);
    if (isMove) event.preventDefault();
    await listUpdatePromise;
    if (isMove) moveSelection(event.key);
    else if (event.key === "Enter" && event.target === search && filteredLatents.length) navigateToView({ name: String(filteredLatents[0].id) });
    else if (event.key === "Enter" && event.target === list) card.focus();
  });
  search.addEventListener("input", () => {
    navigateToView({ q: search.value }, { replace: isTyping }); // One history entry per query, not per character.
    isTyping = true;
  });
  list.addEventListener("scroll", () => {
    renderRows();
    scheduleHistorySave();
  });
  for (const type of ["scroll", "toggle"]) card.addEventListener(type, scheduleHistorySave, { capture: true });
  addEventListener("resize", () => renderRows());
  addEventListener("popstate", restoreView);
  history.scrollRestoration = "manual";
  await restoreView();
}

initializeDashboard();
