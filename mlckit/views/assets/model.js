// Opens a call's function beside the graph. Safe to run again: a live one is skipped.
for (const root of document.querySelectorAll(".mk-model:not(.mk-live)")) {
  const boxes = [...root.querySelectorAll("[data-opens]")];
  const functions = [...root.querySelectorAll("[data-function]")];

  function open(name) {
    for (const box of boxes) box.ariaPressed = box.dataset.opens === name;
    for (const details of functions) details.open = details.dataset.function === name;
  }

  for (const box of boxes) {
    box.onclick = () => {
      open(box.dataset.opens);
      functions.find((details) => details.open).scrollIntoView({ block: "nearest" });
    };
    box.onkeydown = (event) => {
      if (event.key !== "Enter" && event.key !== " ") return;
      event.preventDefault();
      event.stopPropagation();
      box.onclick();
    };
  }
  if (boxes.length) open(boxes[0].dataset.opens);
  root.classList.add("mk-live");
}
