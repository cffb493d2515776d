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

// A page that the browser kept for Back still has the choices that led away from it.
addEventListener("pageshow", ({ persisted }) => persisted && all("form").forEach((form) => form.reset()));

// Give a form the choices that the store has now, and keep whatever the reader has typed or chosen.
function refreshChoices(form, fresh) {
  for (const select of all("select", form)) {
    const [source, chosen] = [fresh.elements[select.name], select.selectedOptions[0]];
    select.parentElement.hidden = source.parentElement.hidden;
    if (select.innerHTML === source.innerHTML) continue;
    const options = [...source.options];
    select.replaceChildren(...options, ...(options.some(({ value }) => value === chosen.value) ? [] : [chosen]));
    select.value = chosen.value;
  }
}

// Put a newer copy of the page in its place. The form stays where it is, so that it keeps the focus.
function replace(main, fresh) {
  const href = main.contains(document.activeElement) && document.activeElement.getAttribute("href");
  const scrolled = main.querySelector(".columns")?.scrollLeft;
  const keyed = (within) => new Map(all("details", within).map((fold, place) => [fold.id || place, fold]));
  const folds = keyed(main);
  for (const [key, fold] of keyed(fresh)) fold.open = folds.get(key)?.open ?? fold.open;
  const [form, freshForm] = [main, fresh].map((each) => each.querySelector(":scope > form"));
  const nodes = [...fresh.childNodes];
  if (form && freshForm) {
    refreshChoices(form, freshForm);
    for (const node of [...main.childNodes]) if (node !== form) node.remove();
    form.before(...nodes.slice(0, nodes.indexOf(freshForm)));
    form.after(...nodes.slice(nodes.indexOf(freshForm) + 1));
  } else {
    main.replaceChildren(...nodes);
  }
  if (scrolled) main.querySelector(".columns")?.scrollTo(scrolled, 0);
  all("a", main).find((link) => link.getAttribute("href") === href)?.focus({ preventScroll: true });
}

async function refresh() {
  const main = document.querySelector("main");
  if (document.hidden) return;
  const version = await (await fetch("/version")).text();
  const isStale = main.dataset.version !== undefined && version !== main.dataset.version;
  // An update would drop a selection of the page's text. One in a field of the form is safe.
  const isSelecting = () => !document.activeElement.matches("input") && !getSelection().isCollapsed;
  document.getElementById("paused").hidden = !(isStale && isSelecting());
  if (!isStale || isSelecting()) return;
  const page = new DOMParser().parseFromString(await (await fetch(location.href)).text(), "text/html");
  if (isSelecting()) return;
  replace(main, page.querySelector("main"));
  main.dataset.version = page.querySelector("main").dataset.version ?? version;
}

async function poll() {
  const isConnected = await refresh().then(() => true, () => false);
  document.getElementById("offline").hidden = isConnected;
  setTimeout(poll, POLL_MILLISECONDS);
}

setTimeout(poll, POLL_MILLISECONDS);
