const splitLines = (text) => (text ? text.split("\n") : []);
const escapePattern = (text) => text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
const WORD_CHARACTER = "[\\p{L}\\p{N}]";

// Convert the search box's text to the pages' notation. \n is a line break, and \\ a backslash.
function parseQuery(input) {
  const text = input.trim().toLowerCase().replace(/\\([n\\])/g, (_, code) => (code === "n" ? "↵" : "\\")) || "␣".repeat(input.length);
  const source = escapePattern(text).replace(/[ ␣]/g, "[ ␣]");
  return text && {
    text,
    id: Number(text.match(/^(?:latent\s*)?#?(\d+)$/)?.[1]),
    pattern: new RegExp(source, "giu"),
    wordPattern: new RegExp(`(?<!${WORD_CHARACTER})${source}(?!${WORD_CHARACTER})`, "giu"),
  };
}

// Match a latent against a query, or return null. Matches sort by ascending rank, then descending score.
// Every exact token and whole word ranks before every substring.
function matchLatent(latent, query, highlighted, exampleCount) {
  if (latent.id === query.id) return { rank: 0, score: 0 };
  const containsQuery = (text) => text.toLowerCase().includes(query.text);
  const equalsQuery = (text) => text.trim().toLowerCase() === query.text;
  const containsWord = (text) => text.search(query.wordPattern) >= 0;
  // Dense latents are less specific to the query, so they score lower.
  const rarity = -Math.log(latent.density || 1);
  const fields = [
    { text: latent.tokens, isExact: equalsQuery, isTopToken: true },
    { text: latent.label, isExact: containsWord, isLabel: true },
    { text: latent.name, isExact: containsWord, isLabel: true, reason: "model:" },
    { text: highlighted, isExact: equalsQuery, reason: "also on" },
    { text: latent.promoted, isExact: equalsQuery, reason: "promotes" },
  ];
  let best = null;
  for (const [fieldIndex, { text, isExact, ...field }] of fields.entries()) {
    if (!containsQuery(text)) continue;
    const words = splitLines(text), hasExactMatch = words.some(isExact), matches = words.filter(hasExactMatch ? isExact : containsQuery);
    const rank = 1 + fieldIndex + (hasExactMatch ? 0 : fields.length);
    const score = rarity * (field.isTopToken ? matches.length / words.length : 1);
    if (!best || rank < best.rank) best = { rank, score, word: matches[0], ...field };
  }
  if (best || !exampleCount) return best;
  return { rank: 1 + 2 * fields.length, score: exampleCount * rarity, reason: `in ${exampleCount} example${exampleCount > 1 ? "s" : ""}` };
}

// Count each latent's examples that contain the query.
function countExamples({ texts, owners }, query, latentCount) {
  const counts = new Uint32Array(latentCount);
  texts.forEach((text, index) => text.includes(query.text) && owners[index].forEach((id) => counts[id]++));
  return counts;
}

// Return `text` as nodes with its best match marked. A long prefix is elided, so that the match fits in a row.
function markText(text, query) {
  const [match] = [...text.matchAll(query.wordPattern), ...text.matchAll(query.pattern)];
  if (!match) return [text];
  const prefix = [...text.slice(0, match.index)];
  const visiblePrefix = prefix.length > 5 ? `…${prefix.slice(-4).join("")}` : prefix.join("");
  return [visiblePrefix, createElement("mark", match[0]), text.slice(match.index + match[0].length)];
}

// Return a Range for each match of `pattern` in `element`. A match may span several text nodes.
function findRanges(element, pattern) {
  const walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT), positions = [];
  while (walker.nextNode()) for (let i = 0; i < walker.currentNode.length; i++) positions.push([walker.currentNode, i]);
  return [...element.textContent.matchAll(pattern)].map((match) => {
    const range = new Range(), [lastNode, lastOffset] = positions[match.index + match[0].length - 1];
    range.setStart(...positions[match.index]);
    range.setEnd(lastNode, lastOffset + 1);
    return range;
  });
}

// Return whether a collapsed example hides or fades part of `range`.
function isClipped(range) {
  const fadeWidth = 32, line = range.startContainer.parentElement.closest(".hs-line > span");
  const bounds = line.getBoundingClientRect(), box = range.getBoundingClientRect();
  return getComputedStyle(line).display === "grid" && (box.left < bounds.left + fadeWidth || box.right > bounds.right - fadeWidth);
}

// Highlight the query in a card, expand the examples that clip it, and return the range of the best match.
function highlightMatches(card, query) {
  const selector = ".hs-title bdi, .hs-model-label bdi, .hs-up, .hs-down, .hs-line > span";
  const elements = query ? [...card.querySelectorAll(selector)] : [];
  const wordRanges = elements.map((element) => findRanges(element, query.wordPattern));
  const ranges = wordRanges.flat().length ? wordRanges : elements.map((element) => findRanges(element, query.pattern));
  CSS.highlights.set("match", new Highlight(...ranges.flat()));
  const clipped = elements.filter((element, i) => element.closest(".hs-line") && ranges[i].some(isClipped));
  for (const element of clipped) element.closest("details").open = true;
  return ranges.flat()[0];
}
