// Draws each launch on the page from its data-picture. Safe to run again: a drawn one is skipped.
for (const root of document.querySelectorAll(".mk-threads[data-picture]:not(.mk-live)")) {
  const WARP = 32, BANKS = 32, SECTOR = 32, MAX_BLOCKS_DRAWN = 1024;
  const data = JSON.parse(root.dataset.picture);
  const product = (extents) => extents.reduce((a, b) => a * b);
  const threadCount = product(data.block);
  const id = `mk-${Math.random().toString(36).slice(2)}`;
  const picked = { scope: "warp", block: 0, thread: 0 }; // block is a position in data.blocks

  const add = (parent, tag, properties) =>
    parent.appendChild(Object.assign(document.createElement(tag), properties));
  const label = (parent, textContent) => add(parent, "div", { className: "mk-label", textContent });
  const plural = (n, noun, many = `${noun}s`) => `${n.toLocaleString("en")} ${n === 1 ? noun : many}`;
  function shape(parent, tag, attributes) {
    const node = parent.appendChild(document.createElementNS("http://www.w3.org/2000/svg", tag));
    for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
    return node;
  }
  const canvas = (parent, width, height) =>
    shape(parent, "svg", { width, height, viewBox: `0 0 ${width} ${height}`, "aria-hidden": true });

  function coordinates(n, [x, y, z]) {
    const all = [n % x, Math.floor(n / x) % y, Math.floor(n / (x * y))];
    return z > 1 ? `(${all.join(", ")})` : y > 1 ? `(${all[0]}, ${all[1]})` : `${n}`;
  }

  function chosenThreads() {
    const size = { thread: 1, warp: WARP, block: data.slots }[picked.scope];
    const first = picked.thread - (picked.thread % size);
    return [first, Math.min(first + size, threadCount)];
  }

  function drawCells(parent, title, count, across, classOf, pick) {
    const box = add(parent, "div");
    label(box, title);
    const columns = across > 1 && across <= WARP && across < count ? across : Math.min(count, WARP);
    const rows = Math.ceil(count / columns);
    const side = Math.max(7, Math.min(18, Math.floor(352 / columns), Math.floor(200 / rows)));
    const svg = canvas(box, columns * side, rows * side);
    for (let n = 0; n < count; n++) {
      const place = { x: (n % columns) * side, y: Math.floor(n / columns) * side };
      const cell = shape(svg, "rect", { ...place, width: side - 2, height: side - 2, rx: 2, class: `mk-cell ${classOf(n)}` });
      cell.onclick = () => pick(n);
    }
  }

  function touched(side) {
    const elements = new Set(), [first, stop] = chosenThreads(), base = picked.block * data.slots;
    for (const [start, figure] of side?.threads.slice(base + first, base + stop) ?? []) {
      const runs = data.figures[figure] ?? [];
      for (let r = 0; r < runs.length; r += 2)
        for (let n = 0; n < runs[r + 1]; n++) elements.add(start + runs[r] + n);
    }
    return elements;
  }

  function drawBuffer(parent, buffer) {
    const box = add(parent, "div", { className: "mk-buffer-box" });
    const title = add(box, "div");
    add(title, "b", { textContent: `${buffer.name} ` });
    add(title, "small", { className: `mk-tag ${buffer.space === "shared" ? "mk-strong" : ""}`, textContent: buffer.space });
    const columns = buffer.columns, rows = Math.ceil(buffer.size / columns);
    const w = Math.min(12, 256 / columns), h = Math.min(12, 256 / rows, Math.max(w, 24 / rows));
    const svg = canvas(box, columns * w, rows * h);
    shape(svg, "rect", { width: columns * w, height: rows * h, class: "mk-ground" });
    const hatch = shape(svg, "pattern", { id: `${id}-${parent.children.length}`, width: 4, height: 4, patternUnits: "userSpaceOnUse", patternTransform: "rotate(45)" });
    shape(hatch, "path", { d: "M0.5 0V4", class: "mk-hatch-gap" });
    shape(hatch, "path", { d: "M2 0V4", class: "mk-hatch" });
    label(box, buffer.caption);
    const counts = label(box, "");
    for (const verb of ["reads", "writes"].filter((verb) => buffer[verb])) {
      const elements = touched(buffer[verb]);
      let d = "";
      for (const n of elements) {
        if (n % columns && elements.has(n - 1)) continue; // part of a run already drawn
        let length = 1;
        while ((n + length) % columns && elements.has(n + length)) length++;
        d += `M${(n % columns) * w} ${Math.floor(n / columns) * h}h${length * w}v${h}h${-length * w}z`;
      }
      shape(svg, "path", { d, class: `mk-${verb}`, ...(verb === "writes" && { fill: `url(#${hatch.id})` }) });
      const only = elements.size === 1 ? ` (number ${[...elements][0]})` : "";
      add(counts, "div", { className: `mk-key-${verb}`, textContent: `${verb === "reads" ? "■" : "▨"} ${verb} ${plural(elements.size, "element")}${only}` });
    }
    if (Math.min(w, h) >= 6) {
      const down = Array.from({ length: columns }, (_, n) => `M${n * w} 0v${rows * h}`);
      const along = Array.from({ length: rows }, (_, n) => `M0 ${n * h}h${columns * w}`);
      shape(svg, "path", { d: [...down, ...along].join(""), class: "mk-rule" });
    }
  }

  function drawSectors(box, addresses, width) {
    const sectors = [...new Set(addresses.map((a) => Math.floor(a / SECTOR)))].sort((a, b) => a - b);
    const svg = canvas(box, 400, Math.ceil(sectors.length / 8) * 16);
    const place = (n) => ({ x: (n % 8) * 50, y: Math.floor(n / 8) * 16, height: 12 });
    sectors.forEach((_, n) => shape(svg, "rect", { ...place(n), width: 48, class: "mk-ground" }));
    for (const address of new Set(addresses)) {
      const at = place(sectors.indexOf(Math.floor(address / SECTOR)));
      shape(svg, "rect", { ...at, x: at.x + (address % SECTOR) * 1.5, width: width * 1.5 - 1, class: "mk-used" });
    }
    const used = Math.round((100 * new Set(addresses).size * width) / (sectors.length * SECTOR));
    return `${plural(sectors.length, "sector")} of 32 bytes, ${used}% used`;
  }

  function drawBanks(box, lanes, width) {
    const words = Math.max(1, width / 4), together = WARP / words;
    const first = lanes.findIndex((a) => a >= 0), start = first - (first % together);
    const wanted = lanes.slice(start, start + together).filter((a) => a >= 0);
    const depths = new Array(BANKS).fill(0);
    for (const word of new Set(wanted.map((a) => Math.floor(a / 4))))
      for (let n = 0; n < words; n++) depths[(word + n) % BANKS]++;
    const passes = Math.max(...depths), side = Math.min(12, 130 / passes), floor = passes * side;
    const svg = canvas(box, 400, floor + 12);
    depths.forEach((depth, bank) => {
      const x = bank * 12.5;
      shape(svg, "rect", { x, y: floor - side, width: 11, height: side - 1, class: "mk-ground" });
      for (let n = 0; n < depth; n++)
        shape(svg, "rect", { x, y: floor - (n + 1) * side, width: 11, height: side - 1, class: n ? "mk-extra" : "mk-used" });
      if (bank % 4 === 0) shape(svg, "text", { x: x + 5, y: floor + 10 }).textContent = bank;
    });
    const part = words > 1 ? ` (${together} lanes)` : "";
    return (passes > 1 ? `a ${passes}-way bank conflict: ${passes} passes` : "no bank conflict: 1 pass") + part;
  }

  function drawRequests(parent) {
    const warp = Math.floor(picked.thread / WARP);
    label(parent, `The costliest request that warp ${warp} makes to each buffer`);
    for (const buffer of data.buffers)
      for (const verb of ["reads", "writes"]) {
        const [first, figure, width, statement] = buffer[verb]?.warps[(picked.block * data.slots) / WARP + warp] ?? [];
        if (first === undefined) continue;
        const lanes = data.figures[figure].map((offset) => (offset < 0 ? -1 : first + offset));
        const box = add(parent, "div", { className: `mk-request mk-request-${verb}` });
        const title = add(box, "div");
        add(title, "b", { textContent: `${verb} ${buffer.name}: ` });
        title.append(buffer.space === "global" ? drawSectors(box, lanes.filter((a) => a >= 0), width) : drawBanks(box, lanes, width));
        add(box, "code", { textContent: data.statements[statement], title: data.statements[statement] });
      }
  }

  const controls = add(root, "div", { className: "mk-controls" });
  const scopes = add(controls, "span", { role: "radiogroup", ariaLabel: "Show one" });
  for (const scope of ["thread", "warp", "block"]) {
    const option = add(scopes, "label");
    add(option, "input", { type: "radio", name: id, checked: scope === picked.scope, onchange: () => pick({ scope }) });
    option.append(`One ${scope}`);
  }
  const sliders = {};
  for (const [name, count] of [["block", data.blocks.length], ["thread", threadCount]]) {
    const row = add(controls, "label", { textContent: name === "block" ? "Block" : "Thread" });
    sliders[name] = add(row, "input", { type: "range", min: 0, max: count - 1, oninput: (event) => pick({ [name]: event.target.valueAsNumber }) });
  }
  const summary = add(controls, "b", { className: "mk-who", ariaLive: "polite" });
  const [launch, buffers, requests] = [0, 1, 2].map(() => add(root, "div", { className: "mk-shelf" }));

  function pick(change) {
    Object.assign(picked, change);
    for (const name in sliders) sliders[name].value = picked[name];
    const block = data.blocks[picked.block], [first, stop] = chosenThreads(), total = product(data.grid);
    const who = { thread: `Thread ${coordinates(first, data.block)} of block`, warp: `Warp ${first / WARP} of block`, block: "Block" };
    summary.textContent = `${who[picked.scope]} ${coordinates(block, data.grid)}`;
    for (const shelf of [launch, buffers, requests]) shelf.replaceChildren();

    const drawn = Math.min(total, MAX_BLOCKS_DRAWN);
    const notes = (drawn < total ? `, the first ${drawn} drawn` : "") + (data.blocks.length < total ? "; hollow ones were not recorded" : "");
    drawCells(launch, `The grid: ${plural(total, "block")}${notes}`, drawn, data.grid[0],
      (n) => (n === block ? "mk-picked" : data.blocks.includes(n) ? "" : "mk-absent"),
      (n) => data.blocks.includes(n) && pick({ block: data.blocks.indexOf(n) }));
    drawCells(launch, `The chosen block: ${plural(threadCount, "thread")}`, threadCount, data.block[0],
      (n) => (n >= first && n < stop ? "mk-picked" : ""), (thread) => pick({ thread }));
    for (const buffer of data.buffers) drawBuffer(buffers, buffer);
    drawRequests(requests);
  }

  root.classList.add("mk-live");
  pick({});
}
