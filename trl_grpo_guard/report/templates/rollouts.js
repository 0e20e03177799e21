"use strict";

// Text reaches the page only through append(), which never reads it as HTML.
function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children.filter(Boolean));
  return made;
}

function rolloutCard({ text, reward, advantage, details, truncated, prompt }) {
  const sign = Math.sign(parseFloat(advantage));
  const scores = element(
    "div", "scores",
    element("b", "", `reward ${reward}`),
    element("b", "advantage", `advantage ${sign > 0 ? "+" : ""}${advantage}`),
    truncated && element("span", "badge warning", "cut off"),
    element("span", "hint", details),
  );
  return element(
    "div", `rollout ${sign > 0 ? "ok" : sign < 0 ? "error" : "not-checked"}`,
    scores,
    prompt !== undefined && element("div", "prompt", prompt),
    text ? element("div", "tokens", text) : element("div", "hint", "No text."),
  );
}

function groupCard({ title, stage, prompt, rollouts }) {
  const about = stage && element("p", "stage", stage);
  const parts = [element("summary", "", title), about, element("div", "prompt", prompt), ...rollouts.map(rolloutCard)];
  return Object.assign(element("details", "group", ...parts), { open: true });
}

function startReader(section) {
  const steps = JSON.parse(document.getElementById("rollout-steps").textContent);
  const moment = document.getElementById("moment");
  const panes = [...section.querySelectorAll(".pane")];
  const pickers = panes.map((pane) => pane.querySelector("select"));

  function drawPanes() {
    const chosen = pickers.map((picker) => steps[picker.value]);
    // The task that a finding is about comes first. Then prompts that both steps have, so that like stands beside like.
    const { subject } = moment.selectedOptions[0].dataset;
    const [left, right] = chosen.map(({ groups }) => groups.map(({ prompt }) => prompt));
    const shared = left.filter((prompt) => right.includes(prompt));
    const rank = ({ task, prompt }) => (task && task === subject ? -1 : [...shared, prompt].indexOf(prompt));
    chosen.forEach(({ groups, generated, rollback }, side) => {
      const list = panes[side].querySelector(".groups");
      list.replaceChildren(...[...groups].sort((a, b) => rank(a) - rank(b)).map(groupCard));
      list.scrollTop = 0;
      panes[side].classList.toggle("abandoned", rollback > 0);
      const count = groups.length < generated ? `${groups.length} of ${generated}` : generated;
      panes[side].querySelector(".shown").textContent = `${count} group${generated === 1 ? "" : "s"}`;
    });
  }

  function show(value) {
    moment.value = value;
    moment.selectedOptions[0].dataset.panes?.split(" ").forEach((place, side) => (pickers[side].value = place));
    drawPanes();
  }

  moment.addEventListener("change", () => show(moment.value));
  for (const picker of pickers) picker.addEventListener("change", () => show("own"));
  for (const link of document.querySelectorAll("a[data-moment]")) {
    link.addEventListener("click", () => show(link.dataset.moment));
  }
  show(moment.value);
}

document.querySelectorAll("#rollouts").forEach(startReader);
