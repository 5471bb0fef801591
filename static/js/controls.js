// Handles copy buttons and filters that submit on change, and keeps forms from being sent twice.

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
  if (!target.matches("[data-submit-on-change]:not([data-sends-empty])")) return;
  for (const name of new Set(formData.keys())) if (!formData.getAll(name).some(Boolean)) formData.delete(name);
}, true);

// Ignore double clicks. The server handles most repeats, but after a password change the repeat has no session.
const DOUBLE_CLICK_MS = 1000;
const sentAt = new WeakMap();
document.addEventListener("submit", (event) => {
  if (event.target.method !== "post" || event.defaultPrevented) return;
  if (event.timeStamp - sentAt.get(event.target) < DOUBLE_CLICK_MS) event.preventDefault();
  else sentAt.set(event.target, event.timeStamp);
});

// Back may restore a page from the cache. Its form then needs a new key, so that it is not taken for a repeat.
addEventListener("pageshow", ({ persisted }) => {
  if (!persisted) return;
  for (const key of document.getElementsByName("form_key")) key.value = crypto.getRandomValues(new Uint32Array(4)).join("-");
});

// A link in each row of a table would repeat the page's whole query, so these buttons change one parameter.
document.addEventListener("click", ({ target }) => {
  const button = target.closest("[data-sets]");
  if (!button) return;
  const query = new URLSearchParams(location.search);
  button.value ? query.set(button.dataset.sets, button.value) : query.delete(button.dataset.sets);
  location.assign(`?${query}`);
});
