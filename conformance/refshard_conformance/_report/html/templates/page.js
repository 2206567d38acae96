"use strict";

document.addEventListener("click", async ({ target }) => {
  if (!target.matches("[data-copy]")) return;
  const text = target.previousElementSibling;
  try {
    await navigator.clipboard.writeText(text.textContent);
    target.textContent = "Copied";
  } catch {
    getSelection().selectAllChildren(text); // there is no clipboard on plain http
    target.textContent = "Selected";
  }
  setTimeout(() => (target.textContent = "Copy"), 1500);
});

// The filters stand in the address after '#', so that a view can be linked to.
function setUpFilters(form) {
  const boxes = [...form.querySelectorAll("[name=status]")];
  const menus = [...form.querySelectorAll("select")];
  const fields = [form.elements.text, ...menus];
  const cases = [...document.querySelectorAll(".case")].map((element) => ({
    element,
    text: [...element.querySelectorAll("summary code, :scope > code, .why, .diagnosis")]
      .map((part) => part.textContent.toLowerCase())
      .join("\n"),
  }));
  const ticked = () => boxes.filter((box) => box.checked).map((box) => box.value);
  const tick = (wanted) => boxes.forEach((box) => (box.checked = wanted(box.value)));
  const has = (data, { name, value }) =>
    !value || data[name] === value || data[name].split(" ").includes(value);

  function filter() {
    const statuses = ticked();
    const words = form.elements.text.value.toLowerCase().split(/\s+/);
    let shown = 0;
    for (const { element, text } of cases) {
      element.hidden = !(
        statuses.includes(element.dataset.status) &&
        menus.every((menu) => has(element.dataset, menu)) &&
        words.every((word) => text.includes(word))
      );
      shown += !element.hidden;
    }
    const [some, all] = [shown, cases.length].map((count) => count.toLocaleString("en"));
    document.getElementById("shown").textContent = `${some} of ${all} shown`;
  }

  function changed() {
    const pairs = fields.filter((field) => field.value).map((field) => [field.name, field.value]);
    history.replaceState(null, "", "#" + new URLSearchParams([...pairs, ["status", ticked()]]));
    filter();
  }

  function followAddress() {
    const wanted = new URLSearchParams(location.hash.slice(1));
    if (fields.some((field) => wanted.has(field.name)) || wanted.has("status")) {
      fields.forEach((field) => (field.value = wanted.get(field.name) ?? ""));
      tick((status) => wanted.get("status")?.split(",").includes(status) ?? true);
    }
    filter();
  }

  form.addEventListener("input", ({ target }) => {
    if (target.name === "verdict" && target.value) tick(() => true);
    changed();
  });
  form.addEventListener("submit", (event) => event.preventDefault());
  form.addEventListener("reset", () => setTimeout(changed));
  window.addEventListener("hashchange", followAddress);
  for (const link of document.querySelectorAll("[data-pick], [data-only]")) {
    link.addEventListener("click", (event) => {
      const { pick, value, only } = link.dataset;
      event.preventDefault();
      fields.forEach((field) => (field.value = field.name === pick ? value : ""));
      tick((status) => !only || status === only);
      changed();
      document.getElementById("cases").scrollIntoView();
    });
  }
  followAddress();
}

document.querySelectorAll("#filters").forEach(setUpFilters);
