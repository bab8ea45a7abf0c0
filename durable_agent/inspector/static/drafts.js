// Keeps what was typed for each question while the tab is open, and shows it again beside that question only.
// A browser would restore text by the position of its form, which changes whenever a question is answered.

const fields = (form) => [...form.querySelectorAll("textarea, [type=checkbox]")];
const property = (field) => (field.type === "checkbox" ? "checked" : "value");

addEventListener("input", ({ target: { form } }) => {
  if (!form?.dataset.draft) return;
  const draft = Object.fromEntries(fields(form).map((field) => [field.name, field[property(field)]]));
  sessionStorage.setItem(form.dataset.draft, JSON.stringify(draft));
});

for (const form of document.querySelectorAll("form[data-draft]")) {
  const draft = JSON.parse(sessionStorage.getItem(form.dataset.draft)) ?? {};
  for (const field of fields(form).filter((field) => draft[field.name])) {
    field[property(field)] = draft[field.name];
    // The draft will be sent with the answer, so it must not be folded away.
    field.closest("details").open = true;
  }
}
