// The server holds all the state, and saves each action as it comes. Only the cursor and the selection live here.
// Names are set as text, never as markup.

const POLL_MS = 1000;
const KEYS = "1234567890";
const ADVICE = {
  spread: "A spread of your images. Give each its class.",
  teach: "These teach the most. Fix the wrong suggestions, then confirm the rest.",
  check: "Picked at random and shown without suggestions, to measure the accuracy. Give each its class.",
  sweep: "The clearest images of one class. Fix any odd ones, then confirm the rest.",
  review: "These labels may be wrong. Fix those that are, then keep the rest.",
};

const $ = (selector) => document.querySelector(selector);
const number = (value) => value.toLocaleString("en");
const counted = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
const percent = (share) => `${Math.round(100 * share)}%`;
const source = (tile, size) => `image/${size}?${new URLSearchParams({ name: tile.image })}`;

let page = null; // the server's last answer
let cursor = 0;
const selected = new Set(); // of names of images
const queue = []; // actions that the server has yet to answer, the first of them on its way
let sent = 0; // actions, ever
let offline = false;
let allSeen = false; // whether the end of the grid has been on the screen

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// Talking to the server

async function ask(path, options) {
  try {
    const answer = await (await fetch(path, options)).json();
    if (offline) notify(null);
    offline = false;
    return answer;
  } catch {
    if (options || !offline) {
      notify(`The server does not answer${options ? ", so that was not saved" : ""}. Start it again to go on.`);
    }
    offline = true;
    return null;
  }
}

async function act(action) {
  sent++;
  if (queue.push(action) > 1) return;
  while (queue.length) {
    const answer = await ask("act", { method: "POST", body: JSON.stringify({ revision: page.view.revision, do: queue[0] }) });
    // What waits was meant to follow this one.
    queue.splice(0, answer && !answer.error ? 1 : Infinity);
    if (answer) notify(answer.error);
    show(answer ?? page);
  }
}

async function poll() {
  const before = sent;
  if (!queue.length && !document.hidden) {
    const answer = await ask("view");
    if (answer && sent === before && JSON.stringify(answer) !== JSON.stringify(page)) show(answer);
  }
}

// Until the next grid is here, a key would be taken for an image that nobody has seen.
const turning = () => queue.some(({ action }) => ["confirm", "switch", "undo"].includes(action));

// Actions

function tiles() {
  const waiting = new Map(queue.flatMap((action) => Object.entries(action.labels ?? {})));
  return page.view.tiles.map((tile) =>
    waiting.has(tile.image) ? { ...tile, label: waiting.get(tile.image), skipped: !waiting.get(tile.image) } : tile,
  );
}

// To the selected images, or else to the one under the cursor, which then moves on.
function assign(labelOf) {
  const alone = !selected.size || $("#zoomed").open;
  const chosen = tiles().filter((tile, index) => (alone ? index === cursor : selected.has(tile.image)));
  if (turning() || !chosen.length) return;
  act({ action: "assign", labels: Object.fromEntries(chosen.map((tile) => [tile.image, labelOf(tile)])) });
  selected.clear();
  move(chosen.length === 1 ? cursor + 1 : cursor);
}

function move(index) {
  cursor = Math.max(0, Math.min(index, page.view.tiles.length - 1));
  drawGrid();
  focusCursor();
}

function focusCursor() {
  if (!$("dialog[open]")) ($("#empty").hidden ? $("#grid").children[cursor] : $("#onward")).focus();
}

function toggle(index) {
  const { image } = page.view.tiles[index];
  if (!selected.delete(image)) selected.add(image);
  move(index);
}

function zoom() {
  $("#zoomed").open ? $("#zoomed").close() : $("#zoomed").showModal();
  drawGrid();
}

// Drawing

function notify(text) {
  for (const notice of document.querySelectorAll(".notice")) Object.assign(notice, { textContent: text, hidden: !text });
}

// Golden-angle steps keep neighbours apart, for any number of classes.
function coloured(node, name) {
  const index = page.view.classes.findIndex(([one]) => one === name);
  node.style.setProperty("--hue", `oklch(0.6 0.15 ${255 + 137.5 * index})`);
  return node;
}

function caption(kind, name, text = name) {
  const words = element("bdi", { className: "name", textContent: text });
  return coloured(element("span", { className: `caption ${kind}`, title: text }, words), name);
}

function captions({ label, suggestion, skipped }) {
  const suggested = suggestion ? caption("suggested", suggestion) : caption("", "", "no label");
  const own = label ? caption("given", label) : skipped ? caption("", "", "skipped") : suggested;
  return page.view.kind === "review" ? [own, suggested] : [own];
}

function show(answer) {
  const before = page?.view;
  page = answer;
  const { view } = page;
  const differs = (part) => !before || JSON.stringify(part(before)) !== JSON.stringify(part(view));
  const turned = differs(({ tiles }) => tiles.map((tile) => tile.image));
  if (turned) newGrid();
  drawSummary();
  if (differs(({ classes }) => classes)) drawClasses();
  drawEmpty();
  drawGrid();
  if (turned && !$("#name").value) focusCursor();
}

function drawSummary() {
  const { view } = page;
  const { estimate } = view;
  document.title = `${page.folder}: Convolva`;
  $("#folder").textContent = page.folder;
  $("#labelled").textContent = `${number(view.labelled)} labelled`;
  $("#total").textContent = `of ${number(view.images - page.unreadable)}${view.skipped ? `, ${number(view.skipped)} skipped` : ""}`;
  $("#accuracy").textContent = estimate ? `${percent(estimate.right / estimate.images)} accuracy` : "Accuracy unknown";
  $("#interval").textContent = estimate
    ? `${percent(estimate.low)} to ${percent(estimate.high)}, from ${counted(estimate.images, "random image")}`
    : "until the first check";
  for (const tab of document.querySelectorAll("[data-mode]")) tab.ariaPressed = tab.dataset.mode === view.mode;
  const naming = view.classes.length ? "" : " Type a name below to add one.";
  $("#advice").textContent = view.tiles.length ? ADVICE[view.kind] + naming : "";
  const unreadable = page.unreadable ? `${counted(page.unreadable, "file")} cannot be read: see the terminal.` : "";
  $("#status").textContent = [page.status, unreadable].filter(Boolean).join(". ");
  $("#saved").textContent = `Each step is saved in ${page.file}`;
  Object.assign($("#undo"), { disabled: !view.undo, title: view.undo ? `Undo ${view.undo}` : "" });
  $("#accept").hidden = view.kind !== "review";
  for (const id of ["all", "zoom", "skip", "accept", "confirm"]) $(`#${id}`).disabled = !view.tiles.length;
}

function newGrid() {
  [cursor, allSeen] = [0, false];
  selected.clear();
  $("#zoomed").close();
  $("#grid").className = page.view.kind;
  $("#grid").replaceChildren(
    ...page.view.tiles.map((tile, index) => {
      const image = element("img", { src: source(tile, "tile"), alt: tile.image, draggable: false });
      const events = { onclick: () => toggle(index), ondblclick: zoom };
      return element("div", { className: "tile", role: "option", ...events }, image);
    }),
  );
  scrollTo(0, 0);
}

function drawGrid() {
  const all = tiles();
  all.forEach((tile, index) => {
    const node = $("#grid").children[index];
    Object.assign(node, { tabIndex: index === cursor ? 0 : -1, ariaSelected: selected.has(tile.image) });
    node.classList.toggle("skipped", tile.skipped);
    while (node.children.length > 1) node.lastChild.remove();
    node.append(...captions(tile));
  });
  drawConfirm();
  if ($("#zoomed").open) {
    $("#zoomed img").src = source(all[cursor], "zoom");
    $("#zoomed bdi").textContent = all[cursor].image;
    $("#zoomed p").replaceChildren(...captions(all[cursor]));
  }
}

// How far the grid reaches below the bar of buttons, in pixels.
const overhang = () => $("#grid").getBoundingClientRect().bottom - $("footer").getBoundingClientRect().top;

function drawConfirm() {
  allSeen ||= overhang() < 8;
  const open = tiles().filter((tile) => !tile.label && !tile.skipped);
  const agreed = open.filter((tile) => tile.suggestion).length;
  const words = agreed ? `Confirm ${agreed}` : open.length ? `Skip ${open.length}` : "Next";
  $("#confirm span").textContent = !allSeen ? "Scroll down" : page.view.kind === "review" ? "Keep" : words;
  $("#confirm").classList.toggle("primary", Boolean(!allSeen || agreed || !open.length));
}

function drawEmpty() {
  const { view } = page;
  $("#empty").hidden = view.tiles.length > 0;
  const left = view.images - view.labelled - view.skipped - page.unreadable;
  const to = (mode) => ({ action: "switch", mode });
  const train = `Train a model with: convolva train "${page.file}"`;
  let [title, text, button, action] = ["Every image has a label", train, "Look for wrong labels", to("review")];
  if (view.mode === "review") {
    title = page.status ? "No label looks wrong so far" : "No label looks wrong";
    text = left > 0 ? `Still without a label: ${counted(left, "image")}.` : train;
    [button, action] = left > 0 || view.skipped ? ["Go on labelling", to("teach")] : [];
  } else if (left > 0) {
    const early = view.mode === "sweep" && view.classes.filter(([, size]) => size).length < 2;
    [title, text] = early
      ? ["There are no suggestions yet", "They need examples of two classes."]
      : ["More images are on their way", "They appear as their features are computed."];
    [button, action] = early ? ["Give examples", to("teach")] : [];
  } else if (view.skipped) {
    [title, button, action] = ["Only skipped images are left", "Bring them back", { action: "unskip" }];
  }
  $("#empty h2").textContent = title;
  $("#empty p").textContent = text;
  Object.assign($("#onward"), { textContent: button, hidden: !button, onclick: () => act(action) });
}

function drawClasses() {
  const { classes } = page.view;
  const buttons = classes.map(([name, size], index) => {
    const key = KEYS[index] ? [element("kbd", { textContent: KEYS[index] })] : [];
    const parts = [...key, element("bdi", { className: "name", textContent: name })];
    parts.push(element("small", { textContent: number(size) }));
    return coloured(element("button", { title: name, onclick: () => assign(() => name) }, ...parts), name);
  });
  $("#classes").replaceChildren(...buttons);
  $("#names").replaceChildren(...classes.map(([name]) => element("option", { value: name })));
  if ($("#editor").open) drawEditor();
}

function drawEditor() {
  const fields = () => [...$("#editor").querySelectorAll("input")];
  const inList = $("#editor ul").contains(document.activeElement);
  const focused = Math.max(fields().indexOf(document.activeElement), 0);
  const rows = page.view.classes.map(([name, size]) => {
    const field = element("input", { value: name, maxLength: 100, ariaLabel: `Rename ${name}` });
    field.onchange = () => field.isConnected && act({ action: "rename", old: name, new: field.value });
    const last = size
      ? element("small", { textContent: counted(size, "image") })
      : element("button", { textContent: "Remove", onclick: () => act({ action: "remove", name }) });
    return coloured(element("li", {}, field, last), name);
  });
  for (const field of fields()) field.onchange = null; // Chromium reports a change as it removes an edited field
  $("#editor ul").replaceChildren(...rows);
  if (inList) (fields()[focused] ?? fields().at(-1)).focus();
}

// Input

for (const tab of document.querySelectorAll("[data-mode]")) {
  tab.onclick = () => act({ action: "switch", mode: tab.dataset.mode });
}
// Nobody confirms images that they have not seen: on a small screen, the button first shows the rest.
$("#confirm").onclick = () => {
  if (!allSeen) scrollBy(0, Math.min(overhang() + 8, $("footer").getBoundingClientRect().top - 60));
  else if (!turning()) act({ action: "confirm" });
  drawConfirm();
};
$("#undo").onclick = () => act({ action: "undo" });
$("#skip").onclick = () => assign(() => "");
$("#accept").onclick = () => assign((tile) => tile.suggestion || tile.label);
$("#zoom").onclick = zoom;
$("#all").onclick = () => {
  if (selected.size === page.view.tiles.length) selected.clear();
  else for (const tile of page.view.tiles) selected.add(tile.image);
  move(cursor);
};
$("#edit").onclick = () => {
  drawEditor();
  $("#editor").showModal();
};
for (const dialog of document.querySelectorAll("dialog")) dialog.onclose = focusCursor;

$("#naming").onsubmit = (event) => {
  event.preventDefault();
  const name = $("#name").value.trim();
  $("#name").value = "";
  if (name && page.view.tiles.length) assign(() => name);
  else if (name) act({ action: "add", name });
  focusCursor();
};
$("#adding").onsubmit = (event) => {
  event.preventDefault();
  act({ action: "add", name: $("#adding input").value });
  event.target.reset();
};

// What a key does just now, if anything.
function command(event) {
  const key = event.key.toLowerCase();
  if (event.target.matches("input")) return key === "escape" && !$("#editor").open && focusCursor;
  if ($("#editor").open || event.altKey) return null;
  if (event.ctrlKey || event.metaKey) return key === "z" && (() => $("#undo").click());
  const columns = getComputedStyle($("#grid")).gridTemplateColumns.split(" ").length;
  const step = { arrowleft: -1, arrowright: 1, arrowup: -columns, arrowdown: columns }[key];
  if (step) return () => page.view.tiles[cursor + step] && move(cursor + step);
  // By its place too, since a French keyboard has other characters there.
  const [name] = page.view.classes[KEYS.indexOf(/^Digit(\d)$/.exec(event.code)?.[1] ?? key)] ?? [];
  if (name) return () => assign(() => name);
  if (key === "n") return () => $("#name").focus();
  if (!event.target.matches("button")) {
    if (key === "enter") return () => $("#confirm").click();
    if (key === " " && page.view.tiles.length) return () => toggle(cursor);
  }
  const button = [...document.querySelectorAll("[data-key]")].find((one) => one.dataset.key === key && !one.hidden);
  return button && (() => button.click());
}

addEventListener("keydown", (event) => {
  const run = page && command(event);
  if (!run) return;
  event.preventDefault();
  // A key that is held may move the cursor, but must not confirm one grid after another.
  if (!event.repeat || event.key.startsWith("Arrow")) run();
});
for (const event of ["scroll", "resize"]) addEventListener(event, () => page && drawConfirm());
addEventListener("visibilitychange", poll);
poll();
setInterval(poll, POLL_MS);
