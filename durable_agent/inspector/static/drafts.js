// Keeps what was typed for each question while the tab is open, and shows it again beside that question only.
// A browser would restore text by the position of its form, which changes whenever a question is answered.

const fields = (form) => [...form.elements].filter((field) => field.matches("textarea, [type=checkbox]"));
const property = (field) => (field.type === "checkbox" ? "checked" : "value");
const place = (field) => `${field.form.dataset.draft} ${field.name}`;
const restored = new WeakSet();

export const isChanged = (field) =>
  field.type === "checkbox" ? field.checked !== field.defaultChecked : field.value !== field.defaultValue;

export function forgetDrafts(form) {
  for (const field of fields(form)) sessionStorage.removeItem(place(field));
}

// This function is called again after each update, for the cards that the update has added.
export function restoreDrafts() {
  for (const field of [...document.querySelectorAll("form[data-draft]")].flatMap(fields)) {
    if (restored.has(field)) continue;
    restored.add(field);
    const draft = JSON.parse(sessionStorage.getItem(place(field)));
    if (draft === null) continue;
    field[property(field)] = draft;
    field.toggleAttribute("data-changed", true);
    // The draft will be sent with the answer, so it must not be folded away.
    field.closest("details")?.setAttribute("open", "");
  }
}

addEventListener("input", ({ target: field }) => {
  if (!field.form?.dataset.draft) return;
  field.toggleAttribute("data-changed", isChanged(field));
  if (isChanged(field)) sessionStorage.setItem(place(field), JSON.stringify(field[property(field)]));
  else sessionStorage.removeItem(place(field));
});

restoreDrafts();
