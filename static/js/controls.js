// Copy buttons, and filters that apply themselves.

document.addEventListener("click", async (event) => {
  const button = event.target.closest("[data-copy]");
  if (!button) return;
  const code = button.previousElementSibling;
  // The clipboard API exists only on HTTPS and localhost.
  if (navigator.clipboard) {
    await navigator.clipboard.writeText(code.textContent);
  } else {
    getSelection().selectAllChildren(code);
    document.execCommand("copy");
  }
  button.classList.add("is-done");
  setTimeout(() => button.classList.remove("is-done"), 1500);
});

document.addEventListener("change", (event) => {
  // A date is still being typed while its year has fewer than four digits.
  const isUnfinished = event.target.type === "date" && event.target.value.startsWith("0");
  if (event.target.type !== "search" && !isUnfinished) event.target.closest("[data-submit-on-change]")?.requestSubmit();
});

document.addEventListener("formdata", ({ target, formData }) => {
  if (!target.matches("[data-submit-on-change]")) return;
  for (const name of new Set(formData.keys())) if (!formData.getAll(name).some(Boolean)) formData.delete(name);
}, true);
