// Keys, the theme and live updates. Every page works without this file.
"use strict";

const POLL_MILLISECONDS = 2000;
const root = document.documentElement;
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const follow = (link) => link?.click();

root.dataset.theme = localStorage.theme ?? "";

function switchTheme() {
  const isDark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.theme = root.dataset.theme = isDark ? "light" : "dark";
}

function focus(element) {
  element?.focus({ preventScroll: true });
  element?.scrollIntoView({ block: element.matches(".turn") ? "start" : "nearest", inline: "nearest" });
}

function step(by) {
  const items = all("main [data-item]");
  const active = document.activeElement;
  const current = active.closest("[data-item]") ?? active.closest("tr")?.querySelector("[data-item]");
  // With nothing chosen, start from what is in sight.
  const inSight = items.find((item) => item.getBoundingClientRect().bottom > 50);
  focus(current ? items[items.indexOf(current) + by] : inSight);
}

function moveInGrid(across, down) {
  const row = document.activeElement.closest(".grid tr");
  if (!row) return false;
  const column = all("a", row).indexOf(document.activeElement);
  const links = all("a", { "-1": row.previousElementSibling, 0: row, 1: row.nextElementSibling }[down] ?? row);
  focus(links[Math.max(0, Math.min(column + across, links.length - 1))]);
  return true;
}

function foldReasoning() {
  const folds = all("details.reasoning");
  const open = folds.some((fold) => !fold.open);
  for (const fold of folds) fold.open = open;
}

function search() {
  const [field, tasks] = [document.getElementById("q"), all("a[href$='/tasks']")[0]];
  if (field) field.focus();
  else if (tasks) location.href = `${tasks.href}#q`;
}

const tab = (number) => () => follow(all(".tabs a")[number]);
const KEYS = {
  j: () => step(1),
  k: () => step(-1),
  ArrowLeft: () => moveInGrid(-1, 0),
  ArrowRight: () => moveInGrid(1, 0),
  ArrowUp: () => moveInGrid(0, -1),
  ArrowDown: () => moveInGrid(0, 1),
  "[": () => follow(all("a[rel=prev]")[0]),
  "]": () => follow(all("a[rel=next]")[0]),
  u: () => follow(all("header nav a").at(-2)),
  1: tab(0),
  2: tab(1),
  3: tab(2),
  "/": search,
  r: foldReasoning,
  t: switchTheme,
  "?": () => document.getElementById("keys").showModal(),
};

addEventListener("keydown", (event) => {
  if (event.target.matches("input, select")) {
    if (event.key === "Escape") event.target.blur();
  } else if (!event.ctrlKey && !event.metaKey && !event.altKey && Object.hasOwn(KEYS, event.key)) {
    if (KEYS[event.key]() !== false) event.preventDefault();
  }
});

addEventListener("click", ({ target }) => {
  if (target.id === "theme") switchTheme();
  if (target.id === "help") KEYS["?"]();
  if (target.id === "keys") target.close();
});

// Arrows go through a list's choices one by one, so with keys the form waits to be applied.
let isByKeys = false;
addEventListener("keydown", () => (isByKeys = true));
addEventListener("pointerdown", () => (isByKeys = false));
addEventListener("change", ({ target }) => target.matches("select") && !isByKeys && target.form.requestSubmit());

// So that a URL holds only what was asked for.
addEventListener("formdata", ({ formData }) => {
  for (const [name, value] of [...formData]) if (value === "") formData.delete(name);
});

async function refresh() {
  const main = document.querySelector("main[data-version]");
  const isBusy = () => document.activeElement.matches("input, select") || !getSelection().isCollapsed;
  if (!main || document.hidden || isBusy()) return;
  if ((await (await fetch("/version")).text()) === main.dataset.version) return;
  const page = new DOMParser().parseFromString(await (await fetch(location.href)).text(), "text/html");
  const fresh = page.querySelector("main[data-version]");
  if (!fresh || isBusy()) return;
  const href = main.contains(document.activeElement) && document.activeElement.getAttribute("href");
  const scrolled = main.querySelector(".columns")?.scrollLeft;
  all("details", main).forEach((fold, place) => all("details", fresh)[place]?.toggleAttribute("open", fold.open));
  if (main.querySelector("form")) fresh.querySelector("form").replaceWith(main.querySelector("form"));
  main.replaceWith(fresh);
  if (scrolled) fresh.querySelector(".columns").scrollLeft = scrolled;
  all("a", fresh).find((link) => link.getAttribute("href") === href)?.focus({ preventScroll: true });
}

async function poll() {
  const isConnected = await refresh().then(() => true, () => false);
  document.getElementById("offline").hidden = isConnected;
  setTimeout(poll, POLL_MILLISECONDS);
}

setTimeout(poll, POLL_MILLISECONDS);
