"use strict";

const promptOf = (group) => group.querySelector(".prompt").textContent;

// Each stored step is a <template>, which the two panes copy.
function startReader(section) {
  const moment = document.getElementById("moment");
  const panes = [...section.querySelectorAll(".pane")];
  const pickers = panes.map((pane) => pane.querySelector("select"));

  function drawPanes() {
    const steps = pickers.map((picker) => document.getElementById(picker.value));
    const groups = steps.map((step) => [...step.content.cloneNode(true).children]);
    // The task that a finding is about comes first. Then prompts that both steps have, so that like stands beside like.
    const { subject } = moment.selectedOptions[0].dataset;
    const [left, right] = groups.map((side) => side.map(promptOf));
    const shared = left.filter((prompt) => right.includes(prompt));
    const rank = (group) => (subject && group.dataset.task === subject ? -1 : [...shared, promptOf(group)].indexOf(promptOf(group)));
    panes.forEach((pane, side) => {
      const list = pane.querySelector(".groups");
      list.replaceChildren(...groups[side].sort((a, b) => rank(a) - rank(b)));
      list.scrollTop = 0;
      pane.classList.toggle("abandoned", steps[side].id.startsWith("abandoned"));
      pane.querySelector(".shown").textContent = steps[side].title;
    });
  }

  function show(value) {
    moment.value = value;
    moment.selectedOptions[0].dataset.panes?.split(" ").forEach((step, side) => (pickers[side].value = step));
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
