// Sends an answer without leaving the page. A click records one answer, and only for the question that it was aimed at.
import { forgetDrafts } from "./drafts.js";
import { patch } from "./patch.js";
import { hold, keepingPlace } from "./place.js";
import { ask } from "./server.js";

const NO_REPLY = "The inspector did not reply, so your answer may or may not be recorded. It is safe to send it again.";
// A request that the user has stopped fires no event, so the page takes a form again after this long.
const RESEND_AFTER_MS = 10000;
let sentAt = -Infinity;

async function send(form, button) {
  const card = form.closest(".question");
  if (card.hasAttribute("aria-busy")) return;
  const body = new URLSearchParams(new FormData(form, button));
  body.set("in-place", "yes");
  card.setAttribute("aria-busy", "true");
  const { page, refusal } = await ask(form.action, { method: "POST", body });
  card.removeAttribute("aria-busy");
  // The person may have gone on to another card while this one waited for its reply.
  const hasFocus = card.contains(document.activeElement) || document.activeElement === document.body;
  const fresh = page?.getElementById(card.id);
  keepingPlace(() => {
    card.querySelector(".refusal")?.remove();
    if (!fresh) return form.before(notice(refusal ? `Your answer was not recorded. ${refusal}` : NO_REPLY));
    // A refusal shows the question as it now is, so the next answer is to that version.
    const version = fresh.querySelector("[name=version]")?.value;
    if (version) form.elements.version.value = version;
    else forgetDrafts(form);
    if (version) fresh.querySelector("header").replaceWith(card.querySelector("header").cloneNode(true));
    patch(card, fresh);
  });
  if (hasFocus) card.querySelector(".refusal, .verdict").focus({ preventScroll: true });
}

function notice(text) {
  const element = Object.assign(document.createElement("p"), { className: "notice bad refusal", tabIndex: -1 });
  element.setAttribute("role", "alert");
  element.textContent = text;
  return element;
}

// The system's double-click time can be set to more than a second. A second click never answers, however late it is.
addEventListener("click", (event) => {
  if (event.detail > 1 && event.target.closest(".choices")) event.preventDefault();
});

addEventListener("submit", (event) => {
  if (event.target.matches(".answer")) {
    event.preventDefault();
    send(event.target, event.submitter);
  } else if (event.target.querySelector(".choices")) {
    // The page stays on screen until the server replies, and a form sent in that time would replace the first request.
    if (event.timeStamp - sentAt < RESEND_AFTER_MS) event.preventDefault();
    else sentAt = event.timeStamp;
  }
});

// The Back button can bring the page back from the browser's memory, exactly as it was left.
addEventListener("pageshow", (event) => {
  if (!event.persisted) return;
  sentAt = -Infinity;
  document.querySelectorAll(".choices").forEach(hold);
});
