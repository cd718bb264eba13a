// Turns each list of steps on the page into a stepper. Safe to run again: a live one is skipped.
for (const root of document.querySelectorAll(".mk-stepper:not(.mk-live)")) {
  const steps = [...root.querySelectorAll(":scope > .mk-step")];
  const last = steps.length - 1;
  let current = Math.max(0, steps.findIndex((step) => step.open));

  const add = (parent, tag, properties) =>
    parent.appendChild(Object.assign(document.createElement(tag), properties));
  const button = (parent, textContent, onclick, more) =>
    add(parent, "button", { type: "button", textContent, onclick, ...more });

  const bar = add(root, "div", { className: "mk-bar" });
  const controls = add(bar, "div");
  const hidden = last === 0;
  const back = button(controls, "←", () => go(current - 1), { ariaLabel: "Previous step", hidden });
  const next = button(controls, "→", () => go(current + 1), { ariaLabel: "Next step", hidden });
  const slider = add(controls, "input", { type: "range", min: 0, max: last, ariaLabel: "Step", hidden });
  slider.oninput = () => go(slider.valueAsNumber);
  const count = add(controls, "span", { className: "mk-count", ariaLive: "polite" });
  // A tab stands in for the loop nests until it is pressed again.
  const tabs = [...root.querySelectorAll(".mk-tab")];
  const nameOf = (tab) => tab.querySelector("summary").textContent;
  const toggles = [...new Set(tabs.map(nameOf))].map((name) =>
    button(controls, name, (event) => showTab(event.target.ariaPressed === "true" ? null : name)));
  let shown = null;
  function showTab(name) {
    shown = name;
    for (const toggle of toggles) toggle.ariaPressed = toggle.textContent === name;
    for (const tab of tabs) tab.open = nameOf(tab) === name;
    root.classList.toggle("mk-on-tab", !!steps[current].querySelector(".mk-tab[open]"));
  }

  const titles = steps.map((step) => step.querySelector("summary").textContent);
  const trail = add(bar, "div", { className: "mk-trail", hidden });
  const stops = titles.map((title, index) => button(trail, title, () => go(index), { tabIndex: -1 }));

  function go(index) {
    current = Math.min(last, Math.max(0, index));
    steps.forEach((step, i) => {
      step.open = i === current;
      stops[i].ariaCurrent = i === current;
    });
    showTab(shown);
    slider.value = current;
    slider.ariaValueText = titles[current];
    back.ariaDisabled = current === 0;
    next.ariaDisabled = current === last;
    count.textContent = `Step ${parseInt(titles[current])}` + (hidden ? "" : ` of ${parseInt(titles[last])}`);
  }

  root.addEventListener("keydown", (event) => {
    const target = { ArrowLeft: current - 1, ArrowRight: current + 1, Home: 0, End: last }[event.key];
    if (target === undefined || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    event.stopPropagation();
    go(target);
  });
  root.tabIndex = 0;
  root.role = "group";
  root.ariaLabel = "Schedule steps. The left and right arrow keys move through them.";
  root.prepend(bar);
  root.classList.add("mk-live");
  go(current);
}
