// Whatever a user or the model wrote goes in through textContent, and so stays text.
const $ = (id) => document.getElementById(id);
const copyOf = (id) => $(id).content.firstElementChild.cloneNode(true);
const [GONE, TOO_LARGE] = [410, 413];
const MOST_CARDS = 100;
const [SECONDS, MAP_SECONDS, SECONDS_PER_MB] = [30, 180, 2]; // to wait for a reply
// An answer is a guess if it is more likely wrong than right, or the next is nearly as likely.
const [LIKELY, CLEAR_LEAD] = [0.5, 0.2];
const LEAST_DROP = 0.02; // a map of smaller changes in probability would show only noise
const NO_SERVER = "The server does not answer. Is “pipeline serve” still running?";

let shown = null; // { file, key } of the picture on the page
let arriving = null; // { file, ready } of another, while it is being read
let mapped = null; // { picture, fields, answer, attention } of the card whose map is wanted
let mapping = null; // aborts the request for a map
let choices = []; // for the next question
let sees = false; // whether the model looks at pictures
let maxBytes = Infinity;

// The server

async function post(address, fields, stop) {
  const body = new FormData();
  for (const [name, value] of Object.entries(fields)) body.append(name, value);
  const usual = fields.explain ? MAP_SECONDS : SECONDS;
  const seconds = Math.round(usual + (SECONDS_PER_MB * (fields.image?.size ?? 0)) / 1e6);
  const timeout = AbortSignal.timeout(1000 * seconds);
  const signal = stop ? AbortSignal.any([timeout, stop]) : timeout;
  const response = await fetch(address, { method: "POST", body, signal }).catch(() => null);
  const reply = await response?.json().catch(() => null);
  if (response?.ok && reply) return reply;
  let message = reply?.error;
  if (signal.aborted) message = `The server gave no reply in ${seconds} seconds. Try again.`;
  else if (response?.status === TOO_LARGE) message ??= "It is too large for the server's proxy.";
  else if (!response || response.status >= 500) message ??= NO_SERVER;
  message ??= `The server refused (${response.status}). Try again.`;
  throw Object.assign(new Error(message), { status: response?.status });
}

async function upload(file) {
  if (file.size <= maxBytes) return post("api/pictures", { image: file });
  throw new Error(`It is larger than the limit of ${maxBytes.toLocaleString("en")} bytes.`);
}

async function answerTo(picture, fields, stop) {
  try {
    return await post("api/ask", { ...fields, picture: picture.key }, stop);
  } catch (error) {
    if (error.status !== GONE) throw error;
    return post("api/ask", { ...fields, image: picture.file }, stop);
  }
}

// The picture

function complain(message, place = "error") {
  $(place).textContent = message;
  $(place).hidden = !message;
  if (message) reveal($(place));
}

function reveal(element) {
  // On a narrow screen the picture stays above all else, and would cover it.
  const [above, own] = [$("looking"), element].map((one) => one.getBoundingClientRect());
  const isUnder = own.left < above.right && !$("looking").contains(element);
  element.style.scrollMargin = `${isUnder ? above.height + 8 : 8}px 0 8px`;
  element.scrollIntoView({ block: "nearest" });
}

function take(file) {
  complain("");
  complain("", "refusal");
  $("reading").hidden = false;
  $("status").textContent = "Reading the picture.";
  const picture = (arriving = { file });
  picture.ready = upload(file)
    .then((reply) => picture === arriving && display(picture, reply))
    .catch((error) => {
      const kept = shown ? ` Questions are still about ${shown.file.name}.` : "";
      if (picture === arriving) complain(`${file.name}: ${error.message}${kept}`, "refusal");
    })
    .finally(() => {
      if (picture !== arriving) return;
      arriving = null;
      $("reading").hidden = true;
    });
}

function display(picture, reply) {
  shown = Object.assign(picture, { key: reply.picture });
  Object.assign($("picture"), { src: reply.preview, alt: picture.file.name });
  $("name").textContent = picture.file.name;
  document.body.classList.add("filled");
  $("frame").hidden = false;
  $("invitation").hidden = true;
  $("choose").textContent = "Another picture";
  for (const card of [...$("answers").children]) if (card.picture !== picture) card.remove();
  $("status").textContent = "The picture is ready. Ask a question.";
  select(null, null);
  if (document.activeElement !== $("choice")) $("question").focus();
}

function select(card, map) {
  mapped = map;
  for (const other of $("answers").children) {
    const button = other.querySelector(".look");
    other.classList.toggle("current", other === card);
    button.setAttribute("aria-pressed", other === card);
    button.textContent = other === card ? "Shown on the picture" : "Show what it rests on";
  }
  showMap();
}

// The first map of a picture takes seconds, so the answer does not wait for it.
async function showMap() {
  mapping?.abort();
  const [map, { signal }] = [mapped, (mapping = new AbortController())];
  $("toggle").hidden = !map;
  $("heat").hidden = $("scale").hidden = $("no-map").hidden = true;
  if (!map) return;
  [$("answered").textContent, $("about").textContent] = [map.answer, map.fields.question];
  if (!$("show-heat").checked) return;
  const tell = (textContent) => Object.assign($("no-map"), { textContent, hidden: !textContent });
  try {
    tell("Covering each part in turn…");
    map.attention ??= (await answerTo(map.picture, { ...map.fields, explain: 1 }, signal)).attention;
  } catch (error) {
    return signal.aborted || tell(error.message);
  }
  if (signal.aborted) return;
  const { drop, image, top, scale } = map.attention;
  if (drop < LEAST_DROP) return tell("No one part: covering any of them hardly weakens this answer.");
  tell("");
  $("heat").src = image;
  $("top").textContent = Math.round(100 * top);
  $("colours").style.background = scale;
  $("heat").hidden = $("scale").hidden = false;
}

// Choices

function setChoices(listed) {
  choices = listed;
  $("chosen").replaceChildren(
    ...listed.map((text) => {
      const chip = copyOf("chip");
      chip.firstElementChild.textContent = text;
      chip.lastElementChild.setAttribute("aria-label", `Remove ${text}`);
      chip.lastElementChild.addEventListener("click", () => {
        setChoices(choices.filter((other) => other !== text));
        $("choice").focus();
      });
      return chip;
    }),
  );
}

function addChoice() {
  const text = $("choice").value.trim();
  const isNew = !choices.some((other) => other.toLowerCase() === text.toLowerCase());
  if (text && isNew) setChoices([...choices, text]);
  $("choice").value = "";
}

// Answers

function percent(probability) {
  if (probability > 0.995) return ">99%";
  return probability < 0.005 ? "<1%" : `${Math.round(100 * probability)}%`;
}

function verdictOf({ prediction, confidence, calibrated, unfamiliar, answers }) {
  if (unfamiliar.length) return ["guess", prediction ?? "Not sure", "no confidence"];
  if (!calibrated) return ["rough", prediction, "no confidence: the model was not calibrated"];
  const sure = `${percent(confidence)} confidence`;
  if (prediction === null) return ["unsure", "Not sure", `at best ${sure}`];
  const isGuess = confidence < LIKELY || confidence - (answers[1]?.probability ?? 0) < CLEAR_LEAD;
  return isGuess ? ["guess", prediction, `only a guess, ${sure}`] : ["likely", prediction, sure];
}

function fill(card, fields, reply) {
  const [kind, answer, detail] = verdictOf(reply);
  const [verdict, actions] = [".verdict", ".actions"].map((part) => card.querySelector(part));
  verdict.firstElementChild.textContent = answer;
  verdict.lastElementChild.textContent = detail;
  verdict.hidden = false;
  card.classList.add(kind);
  const odd = card.querySelector(".unfamiliar");
  const what = `${reply.unfamiliar.join(" and the ")} ${reply.unfamiliar[1] ? "are" : "is"}`;
  odd.hidden = !reply.unfamiliar.length;
  if (!odd.hidden) odd.textContent = `The ${what} unlike those that the model was trained on.`;
  card.querySelector(".waiting").remove();
  for (const { answer, probability } of reply.answers) {
    if (reply.unscored.includes(answer)) continue;
    const rank = copyOf("rank");
    rank.firstElementChild.textContent = answer;
    rank.querySelector("i").style.width = `${100 * probability}%`;
    rank.lastElementChild.textContent = reply.calibrated && odd.hidden ? percent(probability) : probability.toFixed(2);
    card.querySelector(".ranking").append(rank);
  }
  for (const [words, title] of [
    [reply.unknown_words, "The model does not know these words"],
    [reply.unscored, "Never training answers, so not considered"],
  ]) {
    const note = { className: "caution", textContent: `${title}: ${words.join(", ")}.` };
    if (words.length) actions.before(Object.assign(document.createElement("p"), note));
  }
  // An answer that is withheld, or that is about an unfamiliar input, has no evidence to show.
  const hasMap = sees && reply.prediction !== null && odd.hidden;
  const map = hasMap ? { picture: card.picture, fields, answer } : null;
  const look = Object.assign(card.querySelector(".look"), { hidden: !hasMap });
  look.addEventListener("click", () => {
    $("show-heat").checked = true;
    select(card, map);
  });
  select(card, map);
  $("status").textContent = `${answer}, ${detail}. ${odd.textContent}`;
  if (card === $("answers").firstElementChild) reveal(card.querySelector(".head"));
}

function cardFor(picture, question, listed) {
  const card = Object.assign(copyOf("card"), { picture });
  const [among, again] = [".among", ".again"].map((part) => card.querySelector(part));
  card.querySelector(".asked").textContent = question;
  among.textContent = `Chosen among: ${listed.join(" · ")}`;
  among.hidden = again.hidden = !listed.length;
  again.addEventListener("click", () => {
    setChoices(listed);
    $("question").focus();
    reveal($("form"));
  });
  return card;
}

async function ask() {
  addChoice();
  const [picture, question, listed] = [arriving ?? shown, $("question").value.trim(), choices];
  // After a second Enter the question has gone into its card.
  if (!question) return $("answers").children.length || complain("Type a question first.");
  if (!picture) return complain("Add a picture first: drop it, paste it or choose it.");
  if (listed.length === 1) {
    return complain(`“${listed[0]}” is the only choice. Add each choice by itself, two at least.`);
  }
  const card = cardFor(picture, question, listed);
  complain("");
  complain("", "refusal");
  $("answers").prepend(card);
  $("offered").open = false;
  $("answers").children[MOST_CARDS]?.remove();
  $("question").value = "";
  setChoices([]);
  $("status").textContent = "Answering.";
  const giveBack = () => {
    card.remove();
    if ($("question").value) return;
    $("question").value = question;
    if (!choices.length) setChoices(listed);
  };
  await picture.ready;
  if (picture !== shown) return giveBack(); // it was refused, and the question was meant for it
  try {
    const fields = { question, choices: JSON.stringify(listed) };
    const reply = await answerTo(picture, fields);
    if (card.isConnected) fill(card, fields, reply); // or else another picture has come
  } catch (error) {
    if (!card.isConnected) return;
    giveBack();
    complain(error.message);
  }
}

// Events

$("form").addEventListener("submit", (event) => {
  event.preventDefault();
  ask();
});
$("choice").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.isComposing || !event.target.value.trim()) return;
  event.preventDefault();
  addChoice();
});
$("add").addEventListener("click", () => {
  addChoice();
  $("choice").focus();
});
$("file").addEventListener("change", ({ target }) => {
  if (target.files.length) take(target.files[0]);
  target.value = ""; // so that the same file can be chosen again
});
$("picture").addEventListener("load", ({ target }) => {
  $("frame").style.setProperty("--ratio", target.naturalWidth / target.naturalHeight);
});
$("show-heat").addEventListener("change", showMap);

document.addEventListener("paste", (event) => {
  const { files, types } = event.clipboardData;
  // A spreadsheet's cell is copied as text and as a picture of itself.
  const isText = event.target.type === "text" && types.includes("text/plain") && types.includes("text/html");
  if (!files.length || isText) return;
  event.preventDefault();
  take(files[0]);
});
for (const kind of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(kind, (event) => {
    const { files, types } = event.dataTransfer;
    if (!types.includes("Files") && event.target.type === "text") return;
    event.preventDefault();
    document.body.classList.toggle("dragging", kind === "dragover");
    if (kind !== "drop") return;
    if (files.length) take(files[0]);
    else complain("That was not a file. Save the picture and drop the file, or copy it and paste it.", "refusal");
  });
}

// The model

function describe({ run, max_bytes }, { overall, images, encoders, facts, examples }) {
  const score = overall !== null && `${Math.round(overall)}% accurate on held-out questions`;
  const seen = images && `trained on ${images.toLocaleString("en")} pictures`;
  $("model").textContent = [run, seen, score].filter(Boolean).join(" · ");
  [maxBytes, sees] = [max_bytes, encoders.some(({ reads }) => reads === "picture")];
  const element = (tag, textContent) => Object.assign(document.createElement(tag), { textContent });
  for (const [title, lines] of facts) $("facts").append(element("dt", title), element("dd", lines.join("\n")));
  for (const text of examples) {
    const example = copyOf("example");
    example.firstElementChild.textContent = text;
    example.firstElementChild.addEventListener("click", () => {
      $("question").value = text;
      $("question").focus();
      if (arriving ?? shown) ask();
    });
    $("examples").append(example);
  }
  [$("card-of-model").hidden, $("offered").hidden] = [false, !examples.length];
}

const get = (address) => fetch(address, { signal: AbortSignal.timeout(1000 * SECONDS) }).then((r) => r.json());
Promise.all(["api/health", "api/info"].map(get)).then(
  (replies) => describe(...replies),
  () => complain(NO_SERVER),
);
