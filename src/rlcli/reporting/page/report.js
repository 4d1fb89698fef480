"use strict";
// Text from a run only ever becomes a text node. Plotly reads markup in labels, so it gets none of that text.

const runs = JSON.parse(document.getElementById("data").textContent);
const COLOURS = ["#2563eb", "#e0702a", "#159a6c", "#a24bcf", "#d13b66", "#0e95ad", "#8a7a14", "#5d6879"];
const PHASES = ["sampling", "rewards", "sync", "update"];
const TRAINING_CURVES = {
  "frac_reward_zero_std": "Groups without signal",
  "completions/mean_length": "Completion length, tokens",
  "completions/clipped_ratio": "Completions cut off",
  "episodes/mean_turns": "Turns in an episode",
  "episodes/failure_ratio": "Episodes that failed",
  "entropy": "Entropy",
  "kl": "KL from the reference",
  "grad_norm": "Gradient norm",
  "sampler/logprob_gap": "Sampler gap",
};
const SHARES = ["frac_reward_zero_std", "completions/clipped_ratio", "episodes/failure_ratio"];
const GROUPS_PER_PAGE = 10;
runs.forEach((run, index) => (run.colour = COLOURS[index % COLOURS.length]));

const byId = (id) => document.getElementById(id);
const count = (value) => value.toLocaleString("en");
const percent = (share) => `${Math.round(100 * share)}%`;
const number = (value) => (value === null ? "none" : String(Number(value.toPrecision(3))));

function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), className ? { className } : {});
  node.append(...children.filter((child) => child !== false));
  return node;
}

function coloured(node, colour) {
  node.style.background = colour;
  return node;
}

const swatch = (run) => runs.length > 1 && coloured(element("span", "swatch"), run.colour);

function showRuns() {
  document.title = `${runs.map((run) => run.name).join(", ")} · rlcli`;
  for (const run of runs) {
    const progress = `${run.state}, step ${count(run.step)}${run.planned ? ` of ${count(run.planned)}` : ""}`;
    const parts = [element("h1", "", swatch(run), run.name), element("span", `chip ${run.state}`, progress)];
    byId("runs").append(element("div", "run", ...parts, element("span", "hint", run.about)));
    const rows = run.settings.map(([key, value]) => element("tr", "", element("th", "", key), element("td", "", value)));
    const summary = element("summary", "", `Settings of ${run.name}`);
    byId("settings").append(element("details", "card", summary, element("table", "", ...rows)));
  }
}

const withCode = (text) => text.split("`").map((part, index) => (index % 2 ? element("code", "", part) : part));

function showDiagnosis() {
  for (const run of runs) {
    const card = (kind, title, ...parts) => {
      const heading = element("b", "", runs.length > 1 && `${run.name}: `, title);
      byId("diagnosis").append(element("div", `card finding ${kind}`, swatch(run), heading, ...parts));
    };
    for (const { first_step: first, last_step: last, message, way_on: [sentence, command] } of run.findings) {
      const wayOn = command ? [element("p", "", ...withCode(sentence)), element("pre", "command", command)] : [];
      card("", `Step${first < last ? `s ${first} to` : ""} ${last}:`, ...withCode(message), ...wayOn);
    }
    if (run.best.length) card("healthy", "Result:", ...withCode(run.best.join(" ")));
    if (!run.step) {
      card("unsure", run.warm_start.training.step.length ? "No step of RL has finished yet." : "No step has finished yet.");
    } else if (run.doubts.length) {
      card("unsure", "Not yet judged:", element("ul", "", ...run.doubts.map((one) => element("li", "", ...withCode(one)))));
    } else if (!run.findings.length) {
      card("healthy", "No sign of trouble in the metrics.");
    }
  }
}

function smoothed(values) {
  const reach = Math.round(values.length / 50);
  return values.map((value, index) => {
    const near = values.slice(Math.max(0, index - reach), index + reach + 1).filter((one) => one !== null);
    return value === null ? null : near.reduce((sum, one) => sum + one) / near.length;
  });
}

function traces(run, key, withEvaluation) {
  const [x, y, line] = [run.training.step, run.training[key], { color: run.colour, width: 2 }];
  const found = [];
  if (y && y.length >= 25) found.push({ x, y, line: { ...line, width: 1 }, opacity: 0.25, hoverinfo: "skip" });
  if (y) {
    // A value between two gaps has no line to lie on, so it gets a dot.
    const size = y.map((_, index) => ((y[index - 1] ?? y[index + 1] ?? null) === null ? 6 : 0));
    found.push({ x, y: smoothed(y), line, mode: size.some(Boolean) ? "lines+markers" : "lines", marker: { size, opacity: 1 } });
  }
  if (withEvaluation && run.evaluation[key]) {
    const [marker, name] = [{ color: "#fff", size: 9, line }, run.is_trained_on ? "evaluation" : "held out"];
    found.push({ x: run.evaluation.step, y: run.evaluation[key], mode: "markers", marker, name });
  }
  return found;
}

function chart(parent, title, data, { yaxis = {}, ...layout } = {}) {
  if (!data.length) return () => {};
  const plot = element("div", "plot");
  byId(parent).parentElement.hidden = false;
  byId(parent).append(element("div", "card chart", element("h3", "", title), plot));
  const axis = { gridcolor: "#edf0f4", zeroline: false, automargin: true };
  const common = { mode: "lines", name: "", hovertemplate: "%{y:.3g}" };
  const look = { margin: { l: 8, r: 8, t: 8, b: 8 }, font: { size: 11, color: "#5d6879" }, showlegend: false };
  const axes = { xaxis: axis, yaxis: { ...axis, exponentformat: "e", ticklabelstandoff: 4, ...yaxis }, hovermode: "x unified" };
  const options = { responsive: true, displayModeBar: false };
  return () => Plotly.newPlot(plot, data.map((one) => ({ ...common, ...one })), { ...look, ...axes, ...layout }, options);
}

function showCharts() {
  const overlaid = (key, withEvaluation) => runs.flatMap((run) => traces(run, key, withEvaluation));
  const rewards = [...new Set(runs.flatMap((run) => run.rewards))];
  const draws = rewards.map((name) => chart("reward-charts", name, overlaid(`rewards/${name}/mean`, true)));
  if (rewards.length > 1) draws.push(chart("reward-charts", "Weighted total", overlaid("reward", true)));
  draws.push(chart("reward-charts", "KL from the teacher", overlaid("teacher/kl", true)));
  draws.push(chart("reward-charts", "Loss", overlaid("loss", true)));
  for (const [key, title] of new Map(runs.flatMap((run) => run.dataset_curves))) {
    draws.push(chart("dataset-charts", title, overlaid(key, true)));
  }
  for (const [key, title] of [["loss", "Loss"], ["reward", "Held-out reward"]]) {
    draws.push(chart("warm-start-charts", title, runs.flatMap((run) => traces({ ...run, ...run.warm_start }, key, true))));
  }
  const influences = runs.filter((run) => run.influence.length).flatMap(influenceNodes);
  const heading = element("h3", "", "Share of the advantage");
  if (influences.length) byId("reward-charts").append(element("div", "card influence", heading, ...influences));
  for (const [key, title] of Object.entries(TRAINING_CURVES)) {
    const yaxis = SHARES.includes(key) ? { tickformat: ".0%", range: [-0.03, 1.03] } : { rangemode: "tozero" };
    draws.push(chart("training-charts", title, overlaid(key, false), { yaxis }));
  }
  for (const run of runs) {
    const colours = ["#7c9cf0", "#f2b270", "#b9a3e3", "#7cc4a8"];
    const layers = PHASES.filter((phase) => run.training[`time/${phase}`]).map((name, index) => {
      const y = smoothed(run.training[`time/${name}`]);
      return { x: run.training.step, y, name, stackgroup: "time", line: { color: colours[index], width: 1 } };
    });
    const legend = { orientation: "h", y: -0.18, traceorder: "normal", itemwidth: 30 };
    const title = `Seconds per step${runs.length > 1 ? `, ${run.name}` : ""}`;
    draws.push(chart("training-charts", title, layers, { showlegend: true, legend }));
  }
  draws.forEach((draw) => draw()); // Only now does the grid know each card's width.

  const perPoint = Math.max(...runs.map((run) => run.steps_per_point));
  byId("curves-hint").textContent = [
    "Lines are means over training batches, by step.",
    runs.some((run) => run.evaluation.step.length) ? `Circles are ${runs.some((run) => run.is_trained_on) ? "" : "held-out "}evaluations.` : "",
    runs.some((run) => run.training.step.length >= 25) ? "The bold line is a moving average." : "",
    perPoint > 1 ? `A point is the mean of up to ${perPoint} steps.` : "",
  ].join(" ");
}

function influenceNodes(run) {
  const shares = run.influence.map(([name, share]) => {
    const [fill, weight] = [coloured(element("div"), run.colour), run.weights[run.rewards.indexOf(name)]];
    fill.style.width = percent(share);
    const label = element("span", "", name, weight !== undefined && element("span", "hint", ` weight ${weight}`));
    return element("div", "share", label, element("b", "", percent(share)), element("div", "bar", fill));
  });
  const ranks = `GRPO and GDPO would rank ${percent(run.ranked_differently)} of groups differently.`;
  return [...shares, element("p", "hint", swatch(run), ranks)];
}

function highlighted(text, pattern) {
  const parts = pattern ? text.split(pattern) : [text];
  return element("pre", "", ...parts.map((part, index) => (index % 2 ? element("mark", "", part) : part)));
}

function turnNodes(turns, pattern) {
  return turns.map(([role, text, note]) => {
    const kind = ["assistant", "tool", "call", "rewrite", "error"].includes(role) ? role : "";
    const parts = [element("span", "role", role), highlighted(text, pattern)];
    return element("div", `turn ${kind}${note ? " sampled" : ""}`, ...parts, Boolean(note) && element("span", "note", note));
  });
}

function rolloutNode(rollout, pattern) {
  const advantage = rollout.advantage ?? 0;
  const direction = advantage > 0 ? "up" : advantage < 0 ? "down" : "";
  const score = element("div", `advantage ${direction}`, `${advantage > 0 ? "+" : ""}${advantage.toFixed(2)}`);
  score.title = "Advantage";
  const labels = [...rollout.rewards.map(([name, value]) => [name, number(value)]), ...rollout.extra];
  const chips = labels.map(([name, value]) => element("span", "chip", `${name} ${value}`));
  chips.push(element("span", rollout.cut ? "chip cut" : "chip", `${rollout.tokens} tokens${rollout.cut ? ", cut off" : ""}`));
  if (rollout.stop_reason) {
    const isMasked = rollout.cut && runs[byId("run").value].masks_cut_off;
    chips.push(element("span", "chip", `${isMasked ? 0 : rollout.sampled} trained`));
    chips.push(element("span", rollout.has_failed ? "chip cut" : "chip", `ended: ${rollout.stop_reason}`));
  }
  const turns = element("div", "turns", ...turnNodes(rollout.turns, pattern));
  return element("div", "rollout", score, turns, element("div", "chips", ...chips));
}

function groupNode(group, pattern) {
  const best = [...group.rollouts].sort((a, b) => b.advantage - a.advantage);
  const title = element("h3", "", `Step ${group.step}, group ${group.group}`);
  const prompt = element("div", "prompt", ...turnNodes(group.prompt, pattern));
  const thumbnails = group.images.map((src) => Object.assign(element("img"), { src, alt: "An image of the prompt" }));
  const images = thumbnails.length > 0 && element("div", "thumbnails", ...thumbnails);
  const isFlat = !pattern && best.every((rollout) => !rollout.advantage);
  const hasTeacher = Boolean(runs[byId("run").value].training["teacher/kl"]);
  const meaning = hasTeacher ? "Only the teacher gives a signal here, token by token." : "No signal: every advantage is 0.";
  const note = isFlat && element("p", "hint", meaning);
  const rollouts = best.map((rollout) => rolloutNode(rollout, pattern));
  return element("article", "card group", title, note, images, prompt, ...rollouts);
}

function showGroups(limit) {
  const [step, group, query] = ["step", "group", "search"].map((id) => byId(id).value);
  const pattern = query && new RegExp(`(${query.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "i");
  const matches = (turns) => !pattern || turns.some(([, text]) => pattern.test(text));
  const found = runs[byId("run").value].rollouts.groups
    .filter((one) => (!step || one.step === Number(step)) && (!group || one.group === Number(group)))
    .map((one) => (matches(one.prompt) ? one : { ...one, rollouts: one.rollouts.filter((r) => matches(r.turns)) }))
    .filter((one) => one.rollouts.length);
  const completions = found.reduce((sum, one) => sum + one.rollouts.length, 0);
  byId("matches").textContent = `Groups: ${count(found.length)}. Completions: ${count(completions)}, each after its advantage.`;
  byId("groups").replaceChildren(...found.slice(0, limit).map((one) => groupNode(one, pattern)));
  byId("more").hidden = found.length <= limit;
  byId("more").onclick = () => showGroups(limit + GROUPS_PER_PAGE);
}

function chooseRun() {
  const { groups, total_rollouts: total } = runs[byId("run").value].rollouts;
  const distinct = (key) => [...new Set(groups.map((group) => group[key]))].sort((a, b) => a - b);
  for (const key of ["step", "group"]) {
    byId(key).replaceChildren(new Option("all", ""), ...distinct(key).map((value) => new Option(value)));
  }
  byId("step").value = byId("search").value ? "" : distinct("step").at(-1) ?? "";
  const held = groups.reduce((sum, group) => sum + group.rollouts.length, 0);
  byId("sampling").textContent =
    held === total
      ? `This page holds all ${count(total)} logged completions.`
      : `This page holds ${count(held)} of ${count(total)} completions: the first groups of ` +
        `${count(distinct("step").length)} steps spread over the run, each group whole. The rest are in rollouts.jsonl.`;
  showGroups(GROUPS_PER_PAGE);
}

function showRollouts() {
  byId("run").append(...runs.map((run, index) => new Option(run.name, index)));
  byId("run-control").hidden = runs.length === 1;
  byId("run").onchange = chooseRun;
  byId("step").onchange = byId("group").onchange = () => showGroups(GROUPS_PER_PAGE);
  let wasSearching = false;
  byId("search").oninput = () => {
    if (!wasSearching) byId("step").value = ""; // A new search covers the whole run.
    wasSearching = Boolean(byId("search").value);
    showGroups(GROUPS_PER_PAGE);
  };
  chooseRun();
}

showRuns();
showDiagnosis();
showRollouts();
showCharts();
