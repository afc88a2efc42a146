// Adds keys, scrolling through a log and following to pages that otherwise work without a script.

const MAX_LINES = 4000; // kept in the document; the rest is read again when scrolled to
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
if (home && address.href !== location.href) history.replaceState(null, "", address);

function moveFocus(step) {
  const items = [...document.querySelectorAll("[data-item]")].filter((item) => item.offsetParent);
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

// Adds a page at one side, and drops pages at the other. `side` is "earlier" or "later".
function addPage(side, page) {
  const isLater = side === "later";
  if (isLater) edgeOf(side).before(page);
  else keepingPlace(() => edgeOf(side).after(page));
  linkEdge(side, page.dataset[side]);
  const other = isLater ? "earlier" : "later";
  while (log.querySelectorAll(".line").length > MAX_LINES) {
    const [farthest, next] = isLater ? pages() : pages().reverse();
    isLater ? keepingPlace(() => farthest.remove()) : farthest.remove();
    linkEdge(other, next.dataset[other]);
  }
}

function isNear(edge) {
  const own = edge.getBoundingClientRect(), view = log.getBoundingClientRect();
  return own.bottom > view.top - view.height && own.top < view.bottom + view.height;
}

async function read(href) {
  const response = await fetch(href).catch(() => {
    throw new Error("afterpod ui does not answer. Is it still running?");
  });
  if (response.ok) return response;
  const page = parse(await response.text());
  throw new Error(page.querySelector(".message, .empty p")?.textContent ?? response.statusText);
}

// A search can return pages without a match, so this goes on until the edge is out of sight.
async function extend(side) {
  const edge = edgeOf(side), link = edge.querySelector("a");
  if (edge.classList.contains("busy")) return;
  edge.classList.add("busy");
  try {
    for (let href; (href = link.getAttribute("href")) && isNear(edge); ) {
      const fetched = parse(await (await read(href)).text());
      if (href !== link.getAttribute("href")) continue; // its neighbour was dropped meanwhile
      const page = fetched.querySelector(".page");
      addPage(side, page);
      status.textContent = fetched.querySelector(".notice[role=alert]")?.textContent ?? "";
      if (page.children.length) history.replaceState(null, "", href);
    }
  } catch (error) {
    status.textContent = error.message;
  }
  edge.classList.remove("busy");
}

async function follow(href) {
  let rest = "";
  try {
    const reader = (await read(href)).body.pipeThrough(new TextDecoderStream()).getReader();
    for (let part; !(part = await reader.read()).done; ) {
      const messages = (rest + part.value).split("\n");
      rest = messages.pop();
      for (const { html, error } of messages.map((message) => JSON.parse(message))) {
        if (error) throw new Error(error);
        if (!html) continue;
        const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
        addPage("later", parse(html).querySelector(".page"));
        if (isAtEnd) log.scrollTop = log.scrollHeight;
      }
    }
    throw new Error("the connection closed");
  } catch (error) {
    edgeOf("later").querySelector("span").textContent = "Following has stopped.";
    status.textContent = `Following has stopped (${error.message}). Reload to go on.`;
  }
}

if (log) {
  const opened = document.getElementById("opened");
  if (opened) opened.scrollIntoView({ block: "center" });
  else if (log.dataset.opensAt === "end") log.scrollTop = log.scrollHeight;
  log.focus({ preventScroll: true });
  if (log.dataset.follow) follow(log.dataset.follow);
  const extendBoth = () => ["earlier", "later"].forEach(extend);
  log.addEventListener("scroll", extendBoth, { passive: true });
  extendBoth();
}
