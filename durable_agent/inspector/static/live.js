// Keeps a page current, and says so when it cannot.
import { restoreDrafts } from "./drafts.js";
import { patch } from "./patch.js";
import { keepingPlace } from "./place.js";
import { ask } from "./server.js";

const main = document.querySelector("main");
const offline = document.getElementById("offline");
const LOST = "It has lost contact with the inspector. Trying again…";

async function follow() {
  let shown;
  while (main.dataset.live) {
    await new Promise((resolve) => setTimeout(resolve, 1000));
    if (document.hidden) continue;
    const { page, text, refusal } = await ask(main.dataset.live);
    keepingPlace(() => {
      offline.hidden = Boolean(page);
      const why = page ? "" : (refusal ?? LOST);
      // A screen reader would announce the same words again each time that they were set.
      if (offline.querySelector("span").textContent !== why) offline.querySelector("span").textContent = why;
      offline.querySelector("button").hidden = !refusal;
      if (!page || text === shown) return;
      shown = text;
      document.title = page.title;
      patch(main, page.querySelector("main"));
      restoreDrafts();
    });
  }
}

offline.querySelector("button").addEventListener("click", () => location.reload());
document.getElementById(location.hash.slice(1))?.closest("details")?.setAttribute("open", "");
follow();
