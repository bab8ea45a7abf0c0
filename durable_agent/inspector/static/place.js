// Changes the page without moving the card that a person is on, and without sliding a button under their pointer.

const all = (selector) => [...document.querySelectorAll(selector)];
const topOf = (element) => element.getBoundingClientRect().top;

// The stylesheet makes buttons ignore the pointer for their first second on the page. This starts that second again.
export function hold(choices) {
  for (const animation of choices.getAnimations()) animation.currentTime = 0;
}

function isOnScreen(element) {
  const box = element.getBoundingClientRect();
  return box.bottom > 0 && box.top < innerHeight;
}

export function keepingPlace(change) {
  const cards = all(".question").filter(isOnScreen);
  const focused = cards.filter((card) => card.contains(document.activeElement));
  const anchors = [...focused, ...(scrollY ? cards : [])].map((card) => [card, topOf(card)]);
  const before = new Map(all(".choices").map((choices) => [choices, topOf(choices)]));
  change();
  const [anchor, top] = anchors.find(([card]) => card.isConnected) ?? [];
  if (anchor) scrollBy(0, topOf(anchor) - top);
  // A page scrolls by whole pixels, so a fraction of one is no movement.
  for (const choices of all(".choices")) if (!(Math.abs(before.get(choices) - topOf(choices)) < 1)) hold(choices);
}
