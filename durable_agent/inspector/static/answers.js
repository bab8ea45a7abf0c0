// Makes sure that a click records one answer, and only for the question that it was aimed at.

// A request that the user has stopped fires no event, so the page takes answers again after this long.
const RESEND_AFTER_MS = 10000;
let sentAt = -Infinity;

// The stylesheet makes buttons ignore the pointer for their first second on the page. This starts that second again.
function hold(choices) {
  for (const animation of choices.getAnimations()) animation.currentTime = 0;
}

const allChoices = () => [...document.querySelectorAll(".choices")];
const places = () => new Map(allChoices().map((choices) => [choices, choices.getBoundingClientRect().top]));

// Makes a change to the page, and holds the buttons that it moves, since they may now be under the pointer.
export function holdMovedBy(change) {
  const before = places();
  change();
  for (const [choices, top] of places()) if (before.get(choices) !== top) hold(choices);
}

// The system's double-click time can be set to more than a second. A second click never answers, however late it is.
addEventListener("click", (event) => {
  if (event.detail > 1 && event.target.closest(".choices")) event.preventDefault();
});

// The page stays on screen until the server replies, and an answer sent in that time would replace the first request.
addEventListener("submit", (event) => {
  if (!event.target.querySelector(".choices")) return;
  if (event.timeStamp - sentAt < RESEND_AFTER_MS) event.preventDefault();
  else sentAt = event.timeStamp;
});

// The Back button can bring the page back from the browser's memory, exactly as it was left.
addEventListener("pageshow", (event) => {
  if (!event.persisted) return;
  sentAt = -Infinity;
  allChoices().forEach(hold);
});
