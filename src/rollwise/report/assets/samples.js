// The logged samples: searching them, filtering them, and showing them by group.
const GROUPS_PER_PAGE = 10; // of what a filter finds; without one, a page has one group
const ANY_FINISH = "any";
const TINT_LEGEND = "Red tokens diverge from the teacher; blue ones it likes more than the student does.";

const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value) ?? "");

// A prompt or a response, which is text or a list of messages, as a list of {role, text}.
function messagesOf(content) {
  if (!Array.isArray(content)) return [{ text: asText(content) }];
  return content.map((message) => ({
    role: asText(message.role) + (message.new_branch ? " (new branch)" : ""),
    text: asText(message.content || message.tool_calls),
  }));
}

const textsOf = (content) => messagesOf(content).map((message) => message.text);
const responseTexts = (sample) => [...textsOf(sample.turns ?? sample.response), asText(sample.failure)];
const promptTexts = (group) => [...textsOf(group.prompt), asText(group.prompt_text), asText(group.answer)];

// Matches the words as they were typed, in any letter case.
function searchPattern(words) {
  return words ? new RegExp(`(${words.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "i") : null;
}

// Splitting at a captured pattern leaves the matches at the odd places.
function marked(text, pattern) {
  const pieces = pattern ? text.split(pattern) : [text];
  return element("div", "text", pieces.map((piece, i) => (i % 2 ? element("mark", "", piece) : piece)));
}

function conversation(content, pattern) {
  return messagesOf(content).flatMap(({ role, text }) => [role ? element("div", "dim", role) : "", marked(text, pattern)]);
}

function tinted(sample) {
  const tokens = sample.tokens.map((token, i) => {
    const value = sample.divergences[i] ?? 0;
    const strength = (0.75 * Math.abs(value)) / (1 + Math.abs(value));
    const span = Object.assign(element("span", "token", token), { title: `divergence ${value}` });
    return styled(span, { background: `rgb(${value < 0 ? "47 111 222" : "230 80 40"} / ${strength})` });
  });
  return element("div", "text", tokens);
}

function sampleCard(sample, pattern) {
  const parts = Object.entries(sample.rewards ?? {}).map(([name, value]) => `${name} ${figure(value)}`);
  const facts = [`reward ${figure(sample.reward)}`, ...parts, `advantage ${figure(sample.advantage)}`];
  const hasFailed = sample.finish === "error";
  if (sample.finish !== "stop" && !hasFailed) facts.push(`cut off (${sample.finish})`);
  const verdict = sample.advantage > 0 ? "better" : sample.advantage < 0 ? "worse" : "";
  const body = sample.tokens && !pattern ? tinted(sample) : conversation(sample.turns ?? sample.response, pattern);
  const card = element("div", `card sample ${verdict}`, element("div", "dim", facts.join(" · ")), body);
  const failed = hasFailed ? "the episode failed" : "the reward failed";
  if (sample.failure) card.append(element("div", "dim", failed), marked(asText(sample.failure), pattern));
  return card;
}

function promptCard(group, pattern) {
  const card = element("div", "card prompt", conversation(group.prompt, pattern));
  if (group.prompt_text != null) {
    card.append(folded("The prompt as the model saw it", marked(asText(group.prompt_text), pattern)));
  }
  if (group.answer != null) {
    card.append(element("div", "answer", element("div", "dim", "reference answer"), marked(asText(group.answer), pattern)));
  }
  return card;
}

function groupView(group, pattern) {
  const legend = !pattern && group.samples.some((sample) => sample.tokens) ? TINT_LEGEND : "";
  return element(
    "div",
    "group",
    element("h3", "", `${group.source}, step ${group.step}`),
    promptCard(group, pattern),
    element("div", "dim", legend),
    group.samples.map((sample) => sampleCard(sample, pattern)),
  );
}

// One log for each run and kind, and last all of them together. `logged` counts before thinning.
function sampleLogs() {
  const logs = runs.flatMap((run) =>
    Object.entries(run.logged).map(([kind, logged]) => {
      const name = `${run.name}: ${kind}`;
      const groups = run.groups.filter((group) => group.kind === kind).map((group) => ({ ...group, source: name }));
      return { name, logged, groups };
    }),
  );
  const logged = logs.reduce((sum, log) => sum + log.logged, 0);
  return logs.length > 1 ? [...logs, { name: "all", logged, groups: logs.flatMap((log) => log.groups) }] : logs;
}

const countSamples = (groups) => groups.reduce((sum, group) => sum + group.samples.length, 0);

// Two boxes, either of which may be left empty.
function range(name) {
  const box = (end) => input(`${name} ${end}`, { type: "number", step: "any", placeholder: end });
  const [from, to] = [box("from"), box("to")];
  function holds(value) {
    if (!from.value && !to.value) return true;
    return typeof value === "number" && !(value < from.valueAsNumber) && !(value > to.valueAsNumber);
  }
  return { view: field(name, from, to), holds };
}

// The controls, and a function that applies them.
function sampleFilters(logs) {
  const finishes = union(logs.map((log) => log.groups.flatMap((group) => group.samples.map((sample) => String(sample.finish)))));
  const [choice, finish] = [select("Log", logs.map((log) => log.name)), select("Finish", [ANY_FINISH, ...finishes])];
  const search = input("Search", { type: "search", placeholder: "Search the text" });
  const scope = select("Search in", ["anywhere", "in responses", "in prompts"]);
  const [steps, rewards] = [range("Step"), range("Reward")];

  function apply() {
    const [log, pattern] = [logs[choice.selectedIndex], searchPattern(search.value)];
    const hasMatch = (texts) => texts.some((text) => pattern.test(text));
    const filtered = (group) => {
      const allMatch = !pattern || (scope.value !== "in responses" && hasMatch(promptTexts(group)));
      const samples = group.samples
        .filter((sample) => rewards.holds(sample.reward) && [ANY_FINISH, String(sample.finish)].includes(finish.value))
        .filter((sample) => allMatch || (scope.value !== "in prompts" && hasMatch(responseTexts(sample))));
      return { ...group, samples };
    };
    const groups = log.groups.filter((group) => steps.holds(group.step)).map(filtered);
    return { log, pattern, groups: groups.filter((group) => group.samples.length) };
  }
  const view = element("div", "filters", field("Log", choice), steps.view, rewards.view, field("Finish", finish), element("span", "field search", search, scope));
  return { view, apply };
}

function tally(shown, { log, groups }) {
  const [matching, held] = [countSamples(groups), countSamples(log.groups)];
  const found = `Showing ${count(countSamples(shown))} of ${count(matching)} samples`;
  const filtered = matching < held ? ` that match, out of ${count(held)}.` : ".";
  const thinned = held < log.logged ? ` The log was thinned: this page has ${count(held)} of its ${count(log.logged)} samples, with each step's highest rewards first.` : "";
  return found + filtered + thinned;
}

function sampleBrowser() {
  const logs = sampleLogs();
  if (!logs.length) return "No samples were logged.";
  const filters = sampleFilters(logs);
  const slider = input("Group", { type: "range", min: 0, value: 0 });
  const [place, status, list] = [element("span", "dim"), element("p", "dim tally"), element("div", "")];
  let found = filters.apply();

  function show() {
    const { log, groups, pattern } = found;
    const size = countSamples(groups) < countSamples(log.groups) ? GROUPS_PER_PAGE : 1;
    slider.max = Math.max(0, Math.ceil(groups.length / size) - 1);
    const start = slider.valueAsNumber * size;
    const shown = groups.slice(start, start + size);
    const which = shown.length > 1 ? `groups ${count(start + 1)} to ${count(start + shown.length)}` : `group ${count(start + 1)}`;
    place.textContent = shown.length ? `step ${shown[0].step}, ${which} of ${count(groups.length)}` : "";
    status.textContent = tally(shown, found);
    list.replaceChildren(...shown.map((group) => groupView(group, pattern)));
  }

  function stepper(label, by) {
    const button = element("button", "", label);
    button.onclick = () => {
      slider.valueAsNumber += by;
      show();
    };
    return button;
  }

  slider.oninput = show;
  filters.view.oninput = () => {
    found = filters.apply();
    slider.value = 0;
    show();
  };
  show();
  return [filters.view, element("div", "controls", stepper("Previous", -1), slider, stepper("Next", 1), place), status, list];
}
