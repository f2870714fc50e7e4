for (const table of document.querySelectorAll("table.sortable")) {
  const headings = [...table.tHead.rows[0].cells];
  const body = table.tBodies[0];
  headings.forEach((heading, column) => heading.addEventListener("click", () => {
    const rising = heading.getAttribute("aria-sort") !== "ascending";
    headings.forEach((other) => other.removeAttribute("aria-sort"));
    heading.setAttribute("aria-sort", rising ? "ascending" : "descending");
    const key = (row) => row.cells[column].dataset.key ?? row.cells[column].textContent;
    const order = (a, b) => (isNaN(a - b) ? a.localeCompare(b, "en", { numeric: true }) : a - b);
    // What was not measured has an empty key, and goes last either way.
    const compare = (a, b) => (a === "") - (b === "") || (rising ? order(a, b) : order(b, a));
    body.append(...[...body.rows].sort((a, b) => compare(key(a), key(b))));
  }));
}

// Chromium copies a no-break space as a plain one, which would change a file's name in a command.
document.addEventListener("copy", (event) => {
  const selection = getSelection();
  const inCommand = [...document.querySelectorAll("pre")].some((pre) => pre.contains(selection.anchorNode));
  const text = inCommand ? selection.getRangeAt(0).toString() : "";
  if (text.includes("\u00a0")) {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  }
});
