// Users' text enters the page only through textContent.

const NUMBERED = 9;
const REASONS = { wrong: "Likely wrong", doubtful: "Doubtful", fine: "Looks right" };
const SPEAKERS = { user: "User", assistant: "Assistant", tool: "Result" };
// No letter is a command: typing a word searches, wherever the focus is.
const KEYS = {
  Enter: "save", "=": "suggest", 0: "clear", ArrowLeft: "back", ArrowRight: "skip",
  ArrowDown: "down", ArrowUp: "up", " ": "tick", PageUp: "earlier", PageDown: "later",
};
const SEARCH_KEYS = { Enter: "tick", Escape: "endSearch", ArrowDown: "down", ArrowUp: "up" };
const ENDING = 3; // The most letters by which a searched word may outrun a tool's, as "hotels" does "hotel".
const REPEATING = ["up", "down", "back", "skip", "earlier", "later"];

const byId = (id) => document.getElementById(id);

let review; // The task, its tools, the rows' keys, and those that are answered.
let position = 0;
let row = null; // Null past the last row.
let chosen = new Set();
let ranked = []; // The tools with this row's scores. Their order holds while the row is shown.
let listed = []; // Those that match the search.
let cursor = 0;

async function request(path, body) {
  const post = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(path, body && post).catch(() => {
    throw new Error(`The review has stopped${body ? ", so this was not saved" : ""}. Run nlt review again.`);
  });
  const reply = await response.json();
  if (!response.ok) throw new Error(reply.error);
  return reply;
}

function element(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text, dir: "auto" });
}

function say(text, className = "") {
  Object.assign(byId("status"), { textContent: text, className });
}

async function open(index, searched = byId("search").value) {
  row = index < review.rows.length ? await request(`rows/${review.rows[index]}`) : null;
  position = index;
  showProgress();
  if (!row) return;
  chosen = new Set(row.answer ?? row.labels);
  const marked = new Set([...chosen, ...row.labels, ...row.suggested]);
  ranked = review.tools.map((tool, place) => ({ ...tool, score: row.scores[place] }));
  ranked.sort((a, b) => marked.has(b.name) - marked.has(a.name) || b.score - a.score);
  showRow();
  // A search that was begun while this row was on its way goes on.
  if (byId("search").value !== searched) showTools();
  else actions.endSearch();
}

function showProgress() {
  byId("row").hidden = !row;
  byId("done").hidden = Boolean(row);
  byId("position").textContent = row ? `Row ${position + 1} of ${review.rows.length}` : "";
  byId("tally").textContent = `${review.answered.length} answered, ${review.changed} changed`;
  const usable = { undo: review.answered.length > 0, back: position > 0 };
  for (const button of document.querySelectorAll("button")) button.disabled = !(usable[button.dataset.action] ?? row);
}

function turnElement({ role, text, calls = [], tool }) {
  const turn = element("div", `turn ${role}`);
  turn.append(element("div", "speaker", tool ? `Result of ${tool}` : SPEAKERS[role]), element("div", "text", text));
  turn.append(...calls.map((call) => element("div", "call", `Calls ${call}`)));
  return turn;
}

function showRow() {
  const reason = row.answer ? "Answered" : REASONS[row.reason];
  Object.assign(byId("reason"), { textContent: reason, className: row.answer ? "" : row.reason });
  byId("place").textContent = row.place;
  const message = turnElement({ role: "user", text: row.message });
  message.classList.add("message");
  const conversation = byId("conversation");
  conversation.replaceChildren(...row.before.map(turnElement), message, ...row.after.map(turnElement));
  byId("question").hidden = !row.after.length;
  showNames("labels", row.labels, row.labels);
  showNames("suggested", row.suggested, row.labels);
  showNames("answer", [...chosen], row.labels);
  conversation.scrollTop = message.offsetTop; // It stops at the end, so the turns just before stay in view.
}

// With what they add to the labels, and what they take away.
function showNames(id, names, labels) {
  const kept = labels.map((name) => element(names.includes(name) ? "span" : "del", "", name));
  const added = names.filter((name) => !labels.includes(name)).map((name) => element("ins", "", name));
  byId(id).replaceChildren(...kept, ...added, ...(names.length ? [] : [element("span", "none", "no tool")]));
}

function toolElement(tool, index) {
  const item = byId("tool").content.firstElementChild.cloneNode(true);
  item.id = `tool-${index}`;
  item.querySelector("kbd").textContent = index < NUMBERED ? index + 1 : "";
  item.querySelector(".name").textContent = tool.name;
  item.querySelector(".description").textContent = tool.description;
  item.querySelector(".score").textContent = tool.score.toFixed(2);
  item.querySelector("meter").value = tool.score;
  item.addEventListener("click", () => enqueue(() => tick(index)));
  return item;
}

function holds(text, word) {
  const stems = text.replace(/(\p{Ll})(\p{Lu})/gu, "$1 $2").toLowerCase().match(/\p{L}{3,}/gu) ?? [];
  const isStem = (stem) => word.startsWith(stem) && word.length - stem.length <= Math.min(ENDING, stem.length - 1);
  return text.toLowerCase().includes(word) || stems.some(isStem);
}

// Tools whose name matches come before those whose description does.
function showTools() {
  const words = byId("search").value.toLowerCase().split(/\s+/);
  const matches = (text) => words.every((word) => holds(text, word));
  const exact = ranked.filter((tool) => tool.name.toLowerCase() === words.join(" "));
  const byName = ranked.filter((tool) => matches(tool.name));
  const byDescription = ranked.filter((tool) => matches(`${tool.name} ${tool.description}`));
  listed = [...new Set([...exact, ...byName, ...byDescription])];
  cursor = 0;
  byId("tools").replaceChildren(...listed.map(toolElement));
  showChoice();
}

function showChoice() {
  const list = byId("tools");
  listed.forEach((tool, index) => {
    list.children[index].setAttribute("aria-selected", chosen.has(tool.name));
    list.children[index].classList.toggle("cursor", index === cursor);
  });
  list.setAttribute("aria-activedescendant", `tool-${cursor}`);
  list.children[cursor]?.scrollIntoView({ block: "nearest" });
  showNames("answer", [...chosen], row.labels);
}

function choose(names) {
  chosen = new Set(names);
  showChoice();
}

// A tool that was searched for is ticked, never unticked, and that ends the search.
function tick(index) {
  const tool = row && listed[index];
  if (!tool) return;
  const isFound = Boolean(byId("search").value);
  cursor = index;
  if (review.max_tools === 1 && !chosen.has(tool.name)) chosen.clear();
  if (isFound || !chosen.delete(tool.name)) chosen.add(tool.name);
  if (!isFound) return showChoice();
  ranked = [tool, ...ranked.filter((other) => other !== tool)];
  actions.endSearch();
}

function move(step) {
  cursor = Math.max(0, Math.min(listed.length - 1, cursor + step));
  showChoice();
}

function scrollConversation(direction) {
  const conversation = byId("conversation");
  conversation.scrollTop += (direction * conversation.clientHeight) / 2;
}

const actions = {
  async save() {
    const searched = byId("search").value;
    Object.assign(review, await request("answer", { row: review.rows[position], tools: [...chosen] }));
    say(`Saved row ${position + 1}: ${[...chosen].join(", ") || "no tool"}`);
    await open(position + 1, searched);
  },
  async undo() {
    const { row: key, ...progress } = await request("undo", {});
    Object.assign(review, progress);
    await open(review.rows.indexOf(key));
    say(`Took back the answer to row ${position + 1}`, "undone");
  },
  back: () => open(Math.max(0, position - 1)),
  skip: () => open(position + 1),
  suggest: () => choose(row.suggested),
  clear: () => choose([]),
  down: () => move(1),
  up: () => move(-1),
  tick: () => tick(cursor),
  earlier: () => scrollConversation(-1),
  later: () => scrollConversation(1),
  endSearch() {
    byId("search").value = "";
    showTools();
    byId("tools").focus();
  },
};

// One action at a time, so that a key that is pressed during a save acts on the next row.
let queue = Promise.resolve();
function enqueue(work) {
  queue = queue.then(work).catch((error) => say(error.message, "error"));
}

function act(name) {
  const seen = row;
  const isPossible = () => (name === "save" ? row && row === seen : row || name === "undo" || name === "back");
  enqueue(() => isPossible() && actions[name]()); // A row that was not yet shown is never saved.
}

// A digit ticks the tool that is shown with it, unless it goes on spelling a name, as in "s3".
function isTickKey(key) {
  const text = byId("search").value.toLowerCase();
  return /^[1-9]$/.test(key) && !(text && ranked.some((tool) => tool.name.toLowerCase().includes(text + key)));
}

document.addEventListener("keydown", (event) => {
  const { key, target } = event;
  const isSearching = Boolean(byId("search").value);
  const isShortcut = (event.ctrlKey || event.metaKey) && !event.altKey; // With Alt it is AltGr, which types.
  if (event.isComposing || (target.matches("button") && (key === "Enter" || key === " "))) return;
  const name = isShortcut ? key === "z" && !isSearching && "undo" : (isSearching ? SEARCH_KEYS : KEYS)[key];
  if (name) {
    event.preventDefault();
    if (!event.repeat || REPEATING.includes(name)) act(name);
  } else if (!isShortcut && isTickKey(key)) {
    event.preventDefault();
    enqueue(() => tick(Number(key) - 1));
  } else if (!isShortcut && key.length === 1) {
    if (key === "/" && !isSearching) event.preventDefault();
    byId("search").focus();
  }
});
byId("search").addEventListener("input", showTools);
for (const button of document.querySelectorAll("button")) {
  button.addEventListener("click", (event) => {
    // The second click of a double click would answer, or take back, a row that nobody has looked at.
    if (event.detail < 2 || !["save", "undo"].includes(button.dataset.action)) act(button.dataset.action);
    byId("tools").focus(); // Otherwise Enter would press this button again, and not save.
  });
}

enqueue(async () => {
  review = await request("review");
  document.title = byId("task").textContent = `Review: ${review.task}`;
  byId("file").textContent = review.file;
  byId("search").placeholder = `Type to search ${review.tools.length} tools`;
  await open(review.rows.indexOf(review.answered.at(-1)) + 1);
});
