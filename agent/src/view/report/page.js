"use strict";
const byId = (id) => document.getElementById(id);
const search = byId("search");
const { dataset } = document.documentElement;
let index;
// The row that `j` and `k` go on from, also after the focus has left it.
let currentRow;

// If a word is only in a row's closed part, shows the text around it beneath the row.
function showMatch(item, text, words) {
  const summary = item.querySelector(":scope > details > summary")?.textContent.toLowerCase();
  const word = summary && words.find((word) => !summary.includes(word));
  if (!word) return;
  const at = text.toLowerCase().indexOf(word);
  const line = Object.assign(document.createElement("p"), { className: "match" });
  const mark = Object.assign(document.createElement("mark"), { textContent: text.slice(at, at + word.length) });
  line.append("…", text.slice(Math.max(0, at - 24), at), mark, text.slice(at + word.length, at + word.length + 80));
  item.append(line);
}

function textOf(item) {
  const walker = document.createTreeWalker(item, NodeFilter.SHOW_TEXT);
  const parts = [];
  while (walker.nextNode()) parts.push(walker.currentNode.data);
  return parts.join(" ");
}

function filter() {
  index ??= [...document.querySelectorAll(".item")].map((item) => {
    const text = textOf(item);
    return { item, text, lower: text.toLowerCase() };
  });
  for (const line of document.querySelectorAll(".match")) line.remove();
  const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
  let found = 0;
  for (const { item, text, lower } of index) {
    item.hidden = !words.every((word) => lower.includes(word));
    if (!item.hidden && ++found <= 200) showMatch(item, text, words);
  }
  for (const group of document.querySelectorAll(".group")) {
    group.hidden = !group.querySelector(".item:not([hidden])");
    group.firstElementChild.open = words.length > 0;
  }
  byId("matches").value = words.length ? `${found} found` : "";
}

// A browser may refuse storage to a local file or a framed page.
function withStorage(use) {
  try {
    return use(localStorage);
  } catch {
    return null;
  }
}

function switchTheme() {
  const isDark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  dataset.theme = isDark ? "light" : "dark";
  withStorage((storage) => storage.setItem("sandtrail-theme", dataset.theme));
}

function move(step) {
  const rows = [...document.querySelectorAll("summary")].filter((row) => !row.closest("[hidden]"));
  const at = rows.indexOf(currentRow);
  (at < 0 ? rows.at(step > 0 ? 0 : -1) : (rows[at + step] ?? currentRow))?.focus();
}

function clear() {
  search.value = "";
  filter();
}

function reveal(hash) {
  const details = byId(hash.slice(1))?.querySelector(":scope > details");
  if (!details) return;
  if (search.value) clear();
  details.open = true;
  // After the browser has followed the link, which takes the focus away.
  setTimeout(() => details.firstElementChild.focus());
}

function firstMatch() {
  currentRow = undefined;
  move(1);
}

const keys = { "/": () => (search.focus(), search.select()), j: () => move(1), k: () => move(-1), t: switchTheme, Escape: clear };
const keysInSearch = { Escape: () => (clear(), search.blur()), Enter: firstMatch, ArrowDown: firstMatch };
addEventListener("keydown", (event) => {
  const act = (event.target === search ? keysInSearch : keys)[event.key];
  if (!act || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  act();
});
addEventListener("focusin", (event) => (currentRow = event.target.closest?.("summary") ?? currentRow));
addEventListener("click", (event) => reveal(event.target.closest("a.call")?.hash ?? ""));
addEventListener("hashchange", () => reveal(location.hash));
// The address names the call that was opened last, so that it can be shared.
document.addEventListener("toggle", ({ target }) => {
  if (target.open && target.parentElement.id) history.replaceState(null, "", `#${target.parentElement.id}`);
}, true);
search.addEventListener("input", filter);
byId("theme").addEventListener("click", switchTheme);
byId("tools").hidden = false;
const theme = withStorage((storage) => storage.getItem("sandtrail-theme"));
if (theme) dataset.theme = theme;
reveal(location.hash);
