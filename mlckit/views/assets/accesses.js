// Animates each run on the page from its data-film. Safe to run again: a live one is skipped.
document.querySelectorAll(".mk-film[data-film]:not(.mk-live)").forEach(async (root) => {
  root.classList.add("mk-live");
  const data = JSON.parse(root.dataset.film), [frameCount, width] = data.frames;
  if (!frameCount) return;
  const add = (parent, tag, properties) =>
    parent.appendChild(Object.assign(document.createElement(tag), properties));

  // The columns, in the order and with the differencing of animation.py.
  const bytes = Uint8Array.from(atob(data.packed), (c) => c.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  const numbers = new Int32Array(await new Response(stream).arrayBuffer());
  let used = 0;
  const column = (length) => numbers.subarray(used, (used += length));
  const summed = (values) => (values.forEach((_, n) => n && (values[n] += values[n - 1])), values);
  const stepOf = summed(column(frameCount));
  const [statementOf, ...loopValues] = Array.from({ length: width }, () => summed(column(frameCount)));
  const frameOf = summed(column(data.events));
  const [siteOf, indexOf, missed] = [0, 1, 2].map(() => column(data.events));
  const latest = data.sites.map(() => 0);
  indexOf.forEach((move, n) => (indexOf[n] = latest[siteOf[n]] += move));
  const lastStep = stepOf[frameCount - 1];

  function firstAtLeast(sorted, value) {
    let low = 0, high = sorted.length;
    while (low < high) sorted[(low + high) >> 1] < value ? (low = ((low + high) >> 1) + 1) : (high = (low + high) >> 1);
    return low;
  }
  const frameAt = (step) => firstAtLeast(stepOf, step);
  const loopsAt = (frame) => data.statements[statementOf[frame]][1];
  const parallelDepth = data.statements.map(([, loops]) =>
    loops.findIndex((row) => ["parallel", "thread"].includes(data.loops[row].kind)));

  // The frames of one turn of a loop: the turn at `frame`, or else the nearest one.
  function turnOf(row, frame) {
    let at = frame;
    while (at < frameCount && !loopsAt(at).includes(row)) at++;
    if (at === frameCount) for (at = frame; at >= 0 && !loopsAt(at).includes(row); ) at--;
    if (at < 0) return null;
    const depth = loopsAt(at).indexOf(row), outer = loopValues.slice(0, depth + 1);
    const same = (f) => loopsAt(f)[depth] === row && outer.every((values) => values[f] === values[at]);
    let start = at, stop = at;
    while (start > 0 && same(start - 1)) start--;
    while (stop < frameCount && same(stop)) stop++;
    return [start, stop];
  }

  const rows = [...root.querySelectorAll(".mk-row")], pane = root.querySelector(".mk-pane");
  const shelf = add(root.querySelector(".mk-stage"), "div", { className: "mk-grids" });
  const grids = data.buffers.map(({ name, shape }) => {
    const [height, length] = [shape.at(-2) ?? 1, shape.at(-1) ?? 1];
    const [down, across] = [Math.min(height, data.window), Math.min(length, data.window)];
    const cell = Math.min(22, Math.floor((down > 1 ? 200 : 400) / Math.max(down, across)));
    const box = add(shelf, "div");
    const title = add(box, "b", { textContent: name });
    const canvas = add(box, "canvas", { width: across * cell * 2, height: down * cell * 2, ariaHidden: true });
    canvas.style.width = `${across * cell}px`;
    const note = add(box, "div", { className: "mk-label" });
    return { name, shape, height, length, down, across, cell, title, canvas, note, last: new Map(), at: 0, misses: 0 };
  });
  const legend = add(shelf, "div", { className: "mk-label mk-legend" });

  let step = 0, replayed = 0, pointed = null, timer = null;
  const bar = add(root, "div", { className: "mk-bar" });
  root.prepend(bar);
  const [transport, options] = [add(bar, "div"), add(bar, "div")];
  const play = add(transport, "button", { textContent: "Play", className: "mk-play", onclick: () => setPlaying(!timer) });
  add(transport, "button", { textContent: "←", ariaLabel: "Step back", onclick: () => move(-1) });
  add(transport, "button", { textContent: "→", ariaLabel: "Step forward", onclick: () => move(1) });
  const slider = add(transport, "input", { type: "range", min: 0, max: lastStep, ariaLabel: "Position", oninput: () => go(slider.valueAsNumber) });
  const count = add(transport, "span", { className: "mk-count" });
  function choice(title, entries) {
    const select = add(add(options, "label", { textContent: `${title} ` }), "select", { ariaLabel: title, onchange: () => go(step) });
    for (const [value, textContent] of entries) add(select, "option", { value, textContent });
    return select;
  }
  const loops = Object.entries(data.loops).map(([row, loop]) => [row, `loop ${loop.name} (line ${+row + 1})`]);
  const level = choice("Step by", [[-1, "statement"], ...loops]);
  const speed = choice("Speed", [[1, "1×"], [8, "8×"], [64, "64×"], [1024, "1024×"]]);
  const colouring = choice("Show", [["order", "reads and writes"], ["cache", "hits and misses (a model)"]]);

  const values = {};
  for (const row of Object.keys(data.loops).map(Number)) {
    values[row] = add(rows[row], "b", { className: "mk-value" });
    rows[row].onmouseenter = () => ((pointed = row), go(step));
    rows[row].onmouseleave = () => ((pointed = null), go(step));
    rows[row].onclick = () => ((level.value = row), go(step));
  }

  function neighbour(from, direction) {
    const row = +level.value, frame = frameAt(from), turn = row >= 0 && turnOf(row, frame);
    if (!turn) return from + direction;
    const inside = turn[0] <= frame && frame < turn[1];
    let target = direction > 0 ? (inside ? turn[1] : frame) : frame - 1;
    while (target >= 0 && target < frameCount && !loopsAt(target).includes(row)) target += direction;
    if (target < 0 || target === frameCount) return direction > 0 ? lastStep : 0;
    return direction > 0 ? Math.max(from + 1, stepOf[target]) : Math.min(from - 1, stepOf[turnOf(row, target)[0]]);
  }
  const move = (direction) => (setPlaying(false), go(neighbour(step, direction)));

  function setPlaying(playing) {
    clearInterval(timer);
    if (playing && step === lastStep) go(0);
    play.textContent = playing ? "Pause" : "Play";
    timer = !playing ? null : setInterval(() => {
      let target = step;
      for (let n = 0; n < +speed.value && target < lastStep; n++) target = neighbour(target, 1);
      go(target);
      if (step === lastStep || !root.isConnected) setPlaying(false);
    }, 120);
  }

  function colour(name) { // a canvas cannot read a CSS variable, but an element can
    legend.style.color = `var(--${name})`;
    const resolved = getComputedStyle(legend).color;
    legend.style.color = "";
    return resolved;
  }

  function draw(grid, now, region, palette) {
    const { height, length, down, across, cell } = grid, pen = grid.canvas.getContext("2d");
    // A large buffer shows the window, or the slice, that was touched last.
    const slice = Math.floor(grid.at / (height * length));
    const row = Math.floor(grid.at / length) % height, col = grid.at % length;
    const top = row - (row % down), left = col - (col % across);
    const leading = grid.shape.slice(0, -2).reduceRight(([rest, ...found], n) => [Math.floor(rest / n), rest % n, ...found], [slice]).slice(1);
    const spans = [`${top}:${Math.min(top + down, height)}`, `${left}:${Math.min(left + across, length)}`];
    const whole = grid.shape.reduce((a, b) => a * b, 1) === down * across;
    grid.title.textContent = grid.name + (whole ? "" : `[${[...leading, ...spans.slice(grid.shape.length > 1 ? 0 : 1)].join(", ")}]`);

    pen.reset();
    pen.scale(2, 2);
    Object.assign(pen, { font: `${cell * 0.6}px sans-serif`, textAlign: "center", textBaseline: "middle" });
    const side = cell - (cell > 4), byCache = colouring.value === "cache";
    for (let y = 0; y < Math.min(down, height - top); y++)
      for (let x = 0; x < Math.min(across, length - left); x++) {
        const index = (slice * height + top + y) * length + left + x, event = grid.last.get(index);
        const box = [x * cell, y * cell, side, side];
        let fill = palette.line, glyph = "";
        pen.globalAlpha = 0.45;
        if (event !== undefined) {
          const frame = frameOf[event], depth = parallelDepth[statementOf[frame]], age = step - stepOf[frame];
          const writes = data.sites[siteOf[event]][1] === "writes", turn = depth < 0 ? null : loopValues[depth][frame];
          [fill, glyph] = byCache ? (missed[event] ? [palette.bad, "×"] : [palette.good, ""])
            : turn !== null ? [palette[`f${turn % 8}`], `${turn % 100}`] : [writes ? palette.f1 : palette.f0, age ? "" : writes ? "W" : "R"];
          pen.globalAlpha = !age ? 1 : byCache && missed[event] ? 0.85 : 0.28 + 0.45 * 0.9 ** age;
        }
        pen.fillStyle = fill;
        pen.fillRect(...box);
        pen.globalAlpha = 1;
        pen.fillStyle = event !== undefined && stepOf[frameOf[event]] === step ? palette.bg : palette.ink;
        if (glyph && cell >= 10) pen.fillText(glyph, box[0] + side / 2, box[1] + side / 2 + 1);
        pen.strokeStyle = palette.ink;
        if (region?.has(index)) pen.strokeRect(box[0] + 0.5, box[1] + 0.5, side - 1, side - 1);
      }
    const said = Object.entries(now).map(([verb, found]) => `${verb} ${found.size > 1 ? `${found.size} elements` : place(grid, [...found][0])}`);
    const size = whole ? "" : `a part of ${grid.shape.join(" × ")}`;
    const news = region ? `one turn touches ${region.size}` : byCache ? `misses so far: ${grid.misses}` : said.join(", ");
    grid.note.textContent = [size, news].filter(Boolean).join("; ");
    if (said.length && cell < 10) pen.strokeRect((col - left) * cell - 3, (row - top) * cell - 3, cell + 6, cell + 6);
  }
  const place = (grid, index) =>
    `[${grid.shape.reduceRight(([rest, ...found], n) => [Math.floor(rest / n), rest % n, ...found], [index]).slice(1).join(", ")}]`;

  function go(target) {
    step = Math.max(0, Math.min(lastStep, target));
    const [first, stop] = [frameAt(step), frameAt(step + 1)], end = firstAtLeast(frameOf, stop);
    if (end < replayed) {
      replayed = 0;
      for (const grid of grids) Object.assign(grid, { last: new Map(), at: 0, misses: 0 });
    }
    for (; replayed < end; replayed++) {
      const grid = grids[data.sites[siteOf[replayed]][0]];
      grid.last.set((grid.at = indexOf[replayed]), replayed);
      grid.misses += missed[replayed];
    }
    function touched(from, to, groupOf) {
      const found = grids.map(() => ({}));
      for (let n = firstAtLeast(frameOf, from); n < data.events && frameOf[n] < to; n++)
        (found[data.sites[siteOf[n]][0]][groupOf(n)] ??= new Set()).add(indexOf[n]);
      return found;
    }
    const loop = pointed ?? +level.value, turn = loop >= 0 && turnOf(loop, first);
    const now = touched(first, stop, (n) => data.sites[siteOf[n]][1]), regions = turn && touched(...turn, () => "all");
    const names = ["bg", "ink", "line", "good", "bad", ...Array.from({ length: 8 }, (_, n) => `f${n}`)];
    const palette = Object.fromEntries(names.map((name) => [name, colour(name)]));
    grids.forEach((grid, n) => draw(grid, now[n], regions ? regions[n].all ?? new Set() : null, palette));

    const [running, around] = data.statements[statementOf[first]];
    rows.forEach((row, n) => (row.classList.toggle("mk-running", n === running), row.classList.toggle("mk-pointed", n === loop)));
    for (const row in values) {
      const all = loopValues[around.indexOf(+row)];
      values[row].textContent = !all ? "" : `= ${all[first]}` + (all[stop - 1] === all[first] ? "" : `…${all[stop - 1]}`);
    }
    const hidden = rows[running] && Math.abs(rows[running].offsetTop - pane.scrollTop - pane.clientHeight / 2) > pane.clientHeight / 2 - 20;
    if (hidden && pointed === null) pane.scrollTop = rows[running].offsetTop - pane.clientHeight / 2;
    slider.value = step;
    count.textContent = `Step ${(step + 1).toLocaleString("en")} of ${data.complete ? "" : "the first "}${(lastStep + 1).toLocaleString("en")}`;
    const inParallel = parallelDepth.some((depth) => depth >= 0);
    legend.textContent = (colouring.value === "cache" ? "Red, with ×: its last access missed. Green: it hit."
      : inParallel ? "Each parallel iteration has its own colour and number. They are shown in turn, but run at once."
      : "Blue (R) is read, and orange (W) is written. Older accesses fade.") + " Point at a loop to outline what one turn touches.";
  }

  const redraw = new MutationObserver(() => (root.isConnected ? go(step) : null)); // when the theme changes
  redraw.observe(document.body, { attributeFilter: ["data-jp-theme-light"] });
  go(0);
});
