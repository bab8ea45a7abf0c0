// Keeps a run's page current. It patches the page in place, so focus, typed text and open details survive.
import { holdMovedBy } from "./answers.js";

const main = document.querySelector("main");

function patch(old, fresh) {
  if (old.isEqualNode(fresh) || old.nodeName === "TEXTAREA") return;
  if (old.nodeType !== Node.ELEMENT_NODE) {
    old.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    if (name === "open" || name === "disabled") continue;
    const value = fresh.getAttribute(name);
    if (value === null) old.removeAttribute(name);
    else if (value !== old.getAttribute(name)) old.setAttribute(name, value);
  }

  // Nodes pair up by id, or else in order among their kind. None is moved, since that would drop the focus.
  const key = (node) => (node.id ? `#${node.id}` : `${node.nodeName}.${node.classList?.[0]}`);
  const spare = new Map();
  for (const node of old.childNodes) {
    if (node.nodeType === Node.TEXT_NODE) continue;
    if (!spare.has(key(node))) spare.set(key(node), []);
    spare.get(key(node)).push(node);
  }
  const texts = [...old.childNodes].filter((node) => node.nodeType === Node.TEXT_NODE);
  const sameShape =
    old.childNodes.length === fresh.childNodes.length &&
    [...old.childNodes].every((node, at) => key(node) === key(fresh.childNodes[at]));
  if (sameShape) {
    [...fresh.childNodes].forEach((node, at) => patch(old.childNodes[at], node));
    return;
  }
  for (const text of texts) text.remove();
  let last = null;
  for (const node of [...fresh.childNodes]) {
    const existing = spare.get(key(node))?.shift();
    if (existing) patch(existing, node);
    else old.insertBefore(node, last ? last.nextSibling : old.firstChild);
    last = existing ?? node;
  }
  for (const node of [...spare.values()].flat()) {
    const inUse = node.matches(".question") && [...node.querySelectorAll("textarea")].some((field) => field.value);
    if (inUse) node.classList.add("settled");
    else node.remove();
  }
}

async function follow() {
  let shown;
  while (main.dataset.live) {
    await new Promise((resolve) => setTimeout(resolve, 1000));
    if (document.hidden) continue;
    const text = await fetch(main.dataset.live, { redirect: "error", signal: AbortSignal.timeout(10000) })
      .then((response) => (response.ok ? response.text() : null))
      .catch(() => null);
    holdMovedBy(() => {
      document.getElementById("offline").hidden = text !== null;
      if (text === null || text === shown) return;
      shown = text;
      patch(main, new DOMParser().parseFromString(text, "text/html").querySelector("main"));
    });
  }
}

document.getElementById(location.hash.slice(1))?.setAttribute("open", "");
follow();
