// Brings part of the page up to date in place, so that focus, typed text and open details survive.
import { isChanged } from "./drafts.js";

const is = (node, selector) => node.matches?.(selector);
const key = (node) => (node.id ? `#${node.id}` : `${node.nodeName}.${node.classList?.[0]}`);

// An update keeps what the server's lists lack: a card that the person has answered or is answering, and a refusal.
const OWN = ".question.answered, .question[aria-busy], .refusal";
// A question's version stays as it was first shown. If its text changes under the reader, their answer is refused.
const FROZEN = `${OWN}, textarea, [name=version]`;

const isInUse = (node) =>
  is(node, ".question") &&
  (node.contains(document.activeElement) || [...node.querySelectorAll("textarea, input")].some(isChanged));

export function patch(old, fresh) {
  if (old.isEqualNode(fresh) || is(old, FROZEN)) return;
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
  const [olds, news] = [[...old.childNodes], [...fresh.childNodes]];
  if (olds.length === news.length && olds.every((node, at) => key(node) === key(news[at]))) {
    news.forEach((node, at) => patch(olds[at], node));
  } else {
    rebuild(old, olds, news);
  }
}

function rebuild(parent, olds, news) {
  // Nodes pair up by id, or else in order among their kind. None is moved, since that would drop the focus.
  const spare = new Map();
  for (const node of olds) {
    if (node.nodeType === Node.TEXT_NODE) node.remove();
    else if (spare.has(key(node))) spare.get(key(node)).push(node);
    else spare.set(key(node), [node]);
  }
  const pairs = news.map((node) => [node, spare.get(key(node))?.shift()]);
  const kept = new Set();
  for (const node of [...spare.values()].flat()) {
    if (is(node, OWN) || isInUse(node)) kept.add(node);
    else node.remove();
    if (!is(node, OWN)) node.classList?.add("settled");
  }
  let next = parent.firstChild;
  for (const [node, existing] of pairs) {
    if (existing) {
      patch(existing, node);
      next = existing.nextSibling;
      continue;
    }
    // A new node goes below those that were kept, so that they stay where the reader saw them.
    while (kept.has(next)) next = next.nextSibling;
    parent.insertBefore(node, next);
  }
}
