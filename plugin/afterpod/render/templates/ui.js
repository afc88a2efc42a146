// Adds keys, scrolling through a log and following to pages that otherwise work without a script.

const MAX_LINES = 4000; // kept in the document; the rest is read again when scrolled to
const POLL_MS = 1000, MAX_POLL_MS = 15000;
const POLL_PAUSE = 4; // times as long as the last poll took, so that a tab adds little load
const log = document.querySelector("#log");
const status = document.querySelector("#status");

// The pages are under a path that is new at each start. Only this port can read where it is
// stored, so a bookmark from an earlier start can be sent on to it.
const home = document.querySelector(".brand")?.pathname; // the page for a missing token has none
if (home) localStorage.setItem("root", home);
const address = new URL(location);
if (!(home && address.pathname.startsWith(home))) {
  address.pathname = address.pathname.replace(/^\/(~[\w-]+\/)?/, (own) => localStorage.root ?? own);
}
if (!home && address.pathname !== location.pathname) location.replace(address);

// The cookie has the token by now. Without it, the address is safe to copy.
for (const [name, value] of [...address.searchParams]) {
  if (name === "token" || !value) address.searchParams.delete(name);
}
// A name means its newest run, so the address of a log also gets the run that it shows.
const run = log && new URL(log.dataset.address, location).searchParams.get("run");
if (run) address.searchParams.set("run", run);
if (!address.searchParams.has("time")) address.searchParams.delete("near");
if (home && address.href !== location.href) history.replaceState(history.state, "", address);

// After Back, a browser restores what was typed, which is not what the rows were filtered by.
addEventListener("pageshow", () => [...document.forms].forEach((form) => form.reset()));

function moveFocus(step) {
  const items = [...document.querySelectorAll("[data-item]")].filter((item) => item.checkVisibility());
  const top = log?.getBoundingClientRect().top ?? 0;
  const at = items.indexOf(document.activeElement);
  const next = at < 0 ? items.find((item) => item.getBoundingClientRect().top >= top) : items[at + step];
  next?.focus();
}

addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target.matches("input, select")) {
    if (event.key === "Escape") event.target.blur();
    return;
  }
  const control = document.querySelector(`[data-key="${CSS.escape(event.key)}"]`);
  if (event.key === "j" || event.key === "k") moveFocus(event.key === "j" ? 1 : -1);
  else if (control?.matches("input")) control.select(), control.focus();
  else if (control) control.click();
  else return;
  event.preventDefault();
});

// A choice by keyboard waits for Enter, since the arrow keys pass over other options.
for (const select of document.querySelectorAll("select")) {
  let isByKeyboard = false;
  select.onpointerdown = () => (isByKeyboard = false);
  select.onkeydown = (event) => {
    isByKeyboard = true;
    if (event.key === "Enter") select.form.requestSubmit();
  };
  select.onchange = () => isByKeyboard || select.form.requestSubmit();
}

const parse = (html) => new DOMParser().parseFromString(html, "text/html");
const pages = () => [...log.querySelectorAll(".page")];
const edgeOf = (side) => document.getElementById(side);

function keepingPlace(change) {
  const height = log.scrollHeight, top = log.scrollTop;
  change();
  log.scrollTop = top + log.scrollHeight - height;
}

function linkEdge(side, href) {
  const link = edgeOf(side).querySelector("a");
  href ? link.setAttribute("href", href) : link.removeAttribute("href");
}

const timeOf = (line) => line.firstElementChild.title;

// Every page begins with its day, which is worth showing only where it changes.
function hideRepeatedDays() {
  let before;
  for (const day of log.querySelectorAll(".day")) {
    day.hidden = day.textContent === before;
    before = day.textContent;
  }
}

// Adds a page at one side, and drops pages at the other. `side` is "earlier" or "later".
function addPage(side, page) {
  const isLater = side === "later";
  if (isLater) edgeOf(side).before(page), hideRepeatedDays();
  else keepingPlace(() => (edgeOf(side).after(page), hideRepeatedDays()));
  linkEdge(side, page.dataset[side]);
  const other = isLater ? "earlier" : "later";
  while (pages().length > 1 && log.querySelectorAll(".line").length > MAX_LINES) {
    const [farthest, next] = isLater ? pages() : pages().reverse();
    isLater ? keepingPlace(() => (farthest.remove(), hideRepeatedDays())) : farthest.remove();
    linkEdge(other, next.dataset[other]);
  }
}

function isNear(edge) {
  const own = edge.getBoundingClientRect(), view = log.getBoundingClientRect();
  return own.bottom > view.top - view.height && own.top < view.bottom + view.height;
}

// Fetches a page of this log. Its warnings stay, since they are about lines that stay.
async function read(href) {
  const response = await fetch(href).catch(() => {
    throw new Error("afterpod does not answer. Is it still running?");
  });
  const page = parse(await response.text());
  if (!response.ok) {
    const message = (page.querySelector(".message, .empty p") ?? page.body).textContent;
    const isFinal = response.status < 500 && response.status !== 429;
    throw Object.assign(new Error(message), { isFinal });
  }
  const shown = [...document.querySelectorAll(".notice")].map((notice) => notice.textContent);
  const added = [...page.querySelectorAll(".notice")].filter((each) => !shown.includes(each.textContent));
  document.getElementById("notices").append(...added);
  status.textContent = "";
  return page;
}

// A search can return pages without a match, so this goes on until the edge is out of sight.
async function extend(side) {
  const edge = edgeOf(side), link = edge.querySelector("a");
  if (edge.classList.contains("busy")) return;
  edge.classList.add("busy");
  try {
    for (let href; (href = link.getAttribute("href")) && isNear(edge); ) {
      const fetched = await read(href);
      if (href !== link.getAttribute("href")) continue; // its neighbour was dropped meanwhile
      addPage(side, fetched.querySelector(".page"));
    }
  } catch (error) {
    status.textContent = error.message;
  }
  edge.classList.remove("busy");
}

function showNewLines(fetched) {
  const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  for (const part of [".log-head", "#proof"]) {
    const shown = document.querySelector(part), latest = fetched.querySelector(part);
    if (shown.innerHTML !== latest.innerHTML) shown.replaceWith(latest);
  }
  if (fetched.querySelector(".line")) addPage("later", fetched.querySelector(".page"));
  if (isAtEnd) log.scrollTop = log.scrollHeight;
  notePlace();
}

// It polls, since open streams would use up the six connections that all tabs of a site share.
async function follow() {
  let next = log.dataset, pause = "behind" in next ? 0 : POLL_MS;
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, Math.min(pause, MAX_POLL_MS)));
    if (document.hidden) await new Promise((resolve) => addEventListener("visibilitychange", resolve, { once: true }));
    const began = performance.now();
    try {
      const fetched = await read(next.follow);
      next = fetched.querySelector("#log").dataset;
      showNewLines(fetched);
      pause = "behind" in next ? 0 : Math.max(POLL_MS, POLL_PAUSE * (performance.now() - began));
    } catch (error) {
      status.textContent = `${error.isFinal ? "Following has stopped" : "Trying again"}: ${error.message}`;
      if (error.isFinal) break;
      pause = 2 * Math.max(pause, POLL_MS);
    }
  }
  edgeOf("later").querySelector("span").textContent = "Following has stopped.";
}

function lineInTheMiddle() {
  const view = log.getBoundingClientRect(), isBelow = (each) => each.getBoundingClientRect().bottom > view.top + view.height / 2;
  const lines = [...((pages().find(isBelow) ?? log).querySelectorAll(".line"))];
  return lines.find(isBelow) ?? lines.at(-1);
}

// The day is shown, and Go to needs it.
function notePlace() {
  const line = lineInTheMiddle();
  if (!line) return;
  document.getElementById("day").textContent = timeOf(line).slice(0, 10);
  document.querySelector("[name=near]")?.setAttribute("value", timeOf(line));
}

// Scrolling leaves the address as it is, so the place is kept for Back in the tab's storage.
function storePlace() {
  const line = lineInTheMiddle();
  if (line) sessionStorage.setItem(address, new URL(line.firstElementChild.href).searchParams.get("at") ?? "");
}

// An address that names a line always opens there.
async function returnToPlace() {
  const isBack = performance.getEntriesByType("navigation")[0]?.type === "back_forward";
  const at = isBack && sessionStorage.getItem(address);
  if (!at || log.querySelector(".anchor")) return;
  const fetched = await read(`${log.dataset.address}&at=${encodeURIComponent(at)}`);
  const page = fetched.querySelector(".page");
  page.querySelector(".anchor")?.classList.remove("anchor");
  pages()[0].replaceWith(page);
  for (const side of ["earlier", "later"]) linkEdge(side, page.dataset[side]);
}

if (log) {
  await returnToPlace().catch((error) => (status.textContent = error.message));
  const opened = document.getElementById("opened");
  if (opened) opened.scrollIntoView({ block: "center" });
  else if (log.dataset.opensAt === "end") log.scrollTop = log.scrollHeight;
  log.focus({ preventScroll: true });
  if (log.dataset.follow) follow();
  const update = () => (notePlace(), ["earlier", "later"].forEach(extend));
  log.addEventListener("scroll", update, { passive: true });
  addEventListener("pagehide", storePlace);
  update();
}
