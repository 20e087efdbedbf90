// Keeps a page up to date by fetching it again. Only the text that an agent is writing is streamed.
"use strict";

const EVERY_MS = 1500;
const SLOWEST_MS = 6000;
const PATIENCE_MS = 15000;
const NAME_KEY = "trio_ambient.name";
const SCROLL_KEY = "trio_ambient.scroll";

const main = document.querySelector("main");
const trouble = document.getElementById("trouble");
const toggle = document.getElementById("live");
const notice = document.getElementById("notice");

const ticked = () => [...document.querySelectorAll("input[name=run]:checked")].map((box) => box.value);
const isSending = () => document.querySelector("form[aria-busy]") !== null;
// Rows must not move or leave while a person is choosing among them.
const isLive = () => toggle.getAttribute("aria-pressed") === "true" && !ticked().length && !isSending();

function showLiveness() {
  toggle.textContent = isLive() ? "Live" : "Paused";
  followDrafts();
}

let stream = null;

// Only while the page is in sight, since a browser has few connections to one host.
function followDrafts() {
  const section = main.hasAttribute("data-live") && document.getElementById("drafts");
  if (!section || document.hidden || !isLive() || main.hasAttribute("data-stale")) {
    stream?.close();
    stream = null;
    return;
  }
  if (stream) return;
  const list = section.querySelector("ol");
  const drafts = new Map();
  let mayHaveMissed;
  const remove = (items) => {
    for (const item of items) item.remove();
    section.hidden = !list.children.length;
  };
  stream = new EventSource(section.dataset.source);
  stream.addEventListener("open", () => {
    drafts.clear();
    remove([...list.children]);
    mayHaveMissed = main.querySelector("h1 .running") !== null;
  });
  stream.addEventListener("message", async ({ data }) => {
    const { speaker, text } = JSON.parse(data);
    if (text === undefined) {
      const ended = speaker ? [drafts.get(speaker)].filter(Boolean) : [...drafts.values()];
      if (speaker) drafts.delete(speaker);
      else drafts.clear();
      mayHaveMissed = false;
      await refresh(); // first, so that the text is never gone from the page
      return remove(ended);
    }
    if (!drafts.has(speaker)) drafts.set(speaker, list.appendChild(newDraft(speaker, mayHaveMissed)));
    drafts.get(speaker).querySelector("pre").append(text);
    section.hidden = false;
  });
}

function newDraft(speaker, mayHaveMissed) {
  const make = (tag, className, ...children) => {
    const element = Object.assign(document.createElement(tag), { className });
    element.append(...children);
    return element;
  };
  const name = make("p", "speaker", make("strong", "", speaker));
  return make("li", "agent", name, make("pre", mayHaveMissed ? "prose draft joined" : "prose draft"));
}

// Changes only what differs, so that focus, ticks, open details and selected text stay as they are.
function patch(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.hasAttribute("data-still")) return;
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  const keyOf = (node) => `${node.nodeName} ${node.getAttribute?.("id") ?? ""}`;
  const kept = Map.groupBy([...old.childNodes], keyOf);
  const wanted = [...fresh.childNodes].map((node) => {
    const same = kept.get(keyOf(node))?.shift();
    if (same) patch(same, node);
    return same ?? node;
  });
  for (const node of [...kept.values()].flat()) node.remove();
  // Moving an element takes its focus away, so text gives way to it instead.
  let next = old.firstChild;
  for (const node of wanted) {
    while (node.parentNode === old && next !== node && next.nodeType === Node.TEXT_NODE) {
      const text = next;
      next = next.nextSibling;
      text.remove();
    }
    if (node === next) next = next.nextSibling;
    else old.insertBefore(node, next);
  }
}

function say(message) {
  if (trouble.textContent !== message) trouble.textContent = message;
  trouble.hidden = !message;
  main.toggleAttribute("data-stale", Boolean(message));
}

let refreshes = 0;

async function refresh() {
  const mine = ++refreshes;
  let response, page;
  try {
    response = await fetch(location.href, { signal: AbortSignal.timeout(PATIENCE_MS) });
    page = new DOMParser().parseFromString(await response.text(), "text/html");
  } catch {
    return say("The console does not answer. This page comes back by itself when it does.");
  }
  if (!isLive() || mine !== refreshes) return;
  if (main.hasAttribute("data-retry")) {
    if (response.status < 500) location.reload();
  } else if (response.ok) {
    patch(main, page.querySelector("main"));
    say("");
  } else if (response.status === 401) {
    say("Your sign-in has lapsed, so this page is out of date. Reload it to sign in.");
  } else {
    const why = page.querySelector("main h1")?.textContent ?? `Error ${response.status}`;
    say(`${why}. What you see may be out of date.`);
  }
}

async function keepLive() {
  toggle.hidden = false;
  document.addEventListener("visibilitychange", followDrafts);
  toggle.addEventListener("click", () => {
    toggle.setAttribute("aria-pressed", toggle.getAttribute("aria-pressed") !== "true");
    showLiveness();
  });
  for (let took = 0; ; ) {
    // A page that is costly to make is asked for less often.
    await new Promise((resolve) => setTimeout(resolve, Math.max(EVERY_MS, Math.min(5 * took, SLOWEST_MS))));
    const began = performance.now();
    if (!document.hidden && isLive()) await refresh();
    followDrafts();
    took = performance.now() - began;
  }
}

document.addEventListener("submit", (event) => {
  const form = event.target;
  if (form.method !== "post") return;
  if (isSending() || (form.dataset.confirm && !confirm(form.dataset.confirm))) return event.preventDefault();
  form.setAttribute("aria-busy", "true");
  setTimeout(() => form.removeAttribute("aria-busy"), PATIENCE_MS); // the person may have stopped it
  sessionStorage.setItem(SCROLL_KEY, JSON.stringify({ path: location.pathname, top: scrollY }));
});

// A page that the browser kept for its Back button may offer what has been done since.
addEventListener("pageshow", (event) => event.persisted && location.reload());

// Ticks are kept by the run's id, for Back and for a reload.
document.addEventListener("change", (event) => {
  if (event.target.name !== "run") return;
  history.replaceState({ ticked: ticked() }, "");
  showLiveness();
});
for (const box of document.querySelectorAll("input[name=run][type=checkbox]")) {
  box.checked = history.state?.ticked?.includes(box.value) ?? false;
}
showLiveness();

if (notice) {
  // It is said once: a reload or a copied link does not repeat it.
  const address = new URL(location);
  for (const name of ["notice", "proof"]) address.searchParams.delete(name);
  history.replaceState(history.state, "", address);
  notice.querySelector("button").addEventListener("click", () => notice.remove());
  const before = JSON.parse(sessionStorage.getItem(SCROLL_KEY));
  if (before?.path === location.pathname) scrollTo({ top: before.top });
}

// So that a filtered list's address has only the filters that are set.
document.getElementById("filters")?.addEventListener("formdata", ({ formData }) => {
  for (const [name, value] of [...formData]) if (!value) formData.delete(name);
});

document.addEventListener("keydown", (event) => {
  const find = document.querySelector("input[name=find]");
  if (event.key === "/" && find && !event.target.matches("input, textarea, select")) {
    event.preventDefault();
    find.focus();
  }
});

if (main.matches("[data-live], [data-retry]")) keepLive();

const nameField = document.querySelector("input[name=by]");
if (nameField) {
  nameField.value ||= localStorage.getItem(NAME_KEY) ?? "";
  nameField.addEventListener("input", () => localStorage.setItem(NAME_KEY, nameField.value));
}
