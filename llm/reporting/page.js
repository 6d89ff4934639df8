"use strict";

// Blanks come last either way, and values of different protocols stay apart.
function sortBy(heading) {
  const body = heading.closest("table").tBodies[0];
  const before = heading.getAttribute("aria-sort");
  const descends = before ? before === "ascending" : heading.dataset.better === "1";
  for (const other of heading.parentNode.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", descends ? "descending" : "ascending");
  const order = (a, b) =>
    "value" in a.dataset
      ? a.dataset.value - b.dataset.value
      : a.textContent.localeCompare(b.textContent, undefined, { numeric: true });
  const rows = [...body.rows].sort((first, second) => {
    const [a, b] = [first, second].map((row) => row.cells[heading.cellIndex]);
    if (!a.textContent || !b.textContent) return !a.textContent - !b.textContent;
    const apart = (a.dataset.mark ?? "").localeCompare(b.dataset.mark ?? "");
    return apart || (descends ? order(b, a) : order(a, b));
  });
  body.append(...rows);
}

for (const section of document.querySelectorAll("section")) {
  const marks = [...section.querySelectorAll("svg [data-run]")];
  const single = (run) => {
    for (const mark of marks) mark.classList.toggle("dim", run !== null && mark.dataset.run !== run);
  };
  for (const heading of section.querySelectorAll("thead th")) {
    heading.addEventListener("click", () => sortBy(heading));
  }
  for (const row of section.querySelectorAll("tbody tr")) {
    row.addEventListener("mouseenter", () => single(row.dataset.run));
    row.addEventListener("mouseleave", () => single(null));
    row.querySelector("button").addEventListener("click", () => {
      for (const each of section.querySelectorAll(`[data-run="${row.dataset.run}"]`)) {
        each.classList.toggle("off");
      }
    });
  }
  section.querySelector("select")?.addEventListener("change", (event) => {
    for (const figure of section.querySelectorAll("figure")) {
      figure.hidden = !["", event.target.value].includes(figure.dataset.quality);
    }
  });
}

// A list of rows shows only those that match its search box and all of its menus.
for (const list of document.querySelectorAll(".rows")) {
  const rows = [...list.querySelector("tbody").rows];
  list.addEventListener("input", () => {
    const search = list.querySelector("input").value.toLowerCase();
    const menus = [...list.querySelectorAll("select")].filter((menu) => menu.selectedIndex > 0);
    for (const row of rows) {
      const texts = [...row.cells].map((cell) => cell.textContent);
      row.hidden = !(
        texts.some((text) => text.toLowerCase().includes(search)) &&
        menus.every((menu) => texts[menu.dataset.column] === menu.value)
      );
    }
    list.querySelector("output").value = rows.filter((row) => !row.hidden).length;
  });
}
