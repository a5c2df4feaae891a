"use strict";
const byId = (id) => document.getElementById(id);
const search = byId("search");
let index;

function filter() {
  index ??= [...document.querySelectorAll(".item")].map((item) => [item, item.textContent.toLowerCase()]);
  const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
  const found = index.filter(([item, text]) => !(item.hidden = !words.every((word) => text.includes(word))));
  for (const group of document.querySelectorAll(".group")) {
    group.hidden = !group.querySelector(".item:not([hidden])");
    group.firstElementChild.open = words.length > 0;
  }
  byId("matches").value = words.length ? `${found.length} found` : "";
}

function switchTheme() {
  const { dataset } = document.documentElement;
  const isDark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  dataset.theme = isDark ? "light" : "dark";
}

function move(step) {
  const rows = [...document.querySelectorAll("summary")].filter((row) => !row.closest("[hidden]"));
  (rows[rows.indexOf(document.activeElement) + step] ?? rows[step > 0 ? 0 : rows.length - 1])?.focus();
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

const keys = { "/": () => search.focus(), j: () => move(1), k: () => move(-1), t: switchTheme, Escape: clear };
const keysInSearch = { Escape: () => (clear(), search.blur()), Enter: () => move(1), ArrowDown: () => move(1) };
addEventListener("keydown", (event) => {
  const act = (event.target === search ? keysInSearch : keys)[event.key];
  if (!act || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  act();
});
addEventListener("click", (event) => reveal(event.target.closest("a.call")?.hash ?? ""));
search.addEventListener("input", filter);
byId("theme").addEventListener("click", switchTheme);
byId("tools").hidden = false;
reveal(location.hash);
