// Whatever a user or the model wrote goes in through textContent, and so stays text.
const $ = (id) => document.getElementById(id);
const copyOf = (id) => $(id).content.firstElementChild.cloneNode(true);
const GONE = 410;
const MOST_CARDS = 100;

let shown = null; // { file, key } of the picture on the page
let arriving = null; // a promise, while another is being read
let attention = null;

async function post(address, fields) {
  const body = new FormData();
  for (const [name, value] of Object.entries(fields)) body.append(name, value);
  const response = await fetch(address, { method: "POST", body }).catch(() => {
    throw new Error("The server does not answer. Is “pipeline serve” still running?");
  });
  const reply = await response.json().catch(() => ({}));
  if (response.ok) return reply;
  const message = reply.error ?? `The server refused (${response.status}). Try again.`;
  throw Object.assign(new Error(message), { status: response.status });
}

function complain(message) {
  $("error").textContent = message;
  $("error").hidden = !message;
}

function percent(probability) {
  if (probability > 0.995) return ">99%";
  return probability < 0.005 ? "<1%" : `${Math.round(100 * probability)}%`;
}

function take(file) {
  complain("");
  $("reading").hidden = false;
  $("status").textContent = "Reading the picture.";
  const mine = post("api/pictures", { image: file })
    .then((reply) => mine === arriving && display(file, reply))
    .catch((error) => mine === arriving && complain(`${file.name}: ${error.message}`))
    .finally(() => {
      if (mine !== arriving) return;
      arriving = null;
      $("reading").hidden = true;
    });
  arriving = mine;
}

function display(file, reply) {
  shown = { file, key: reply.picture };
  Object.assign($("picture"), { src: reply.preview, alt: file.name });
  $("stage").classList.add("filled");
  $("frame").hidden = $("empty").hidden = false;
  $("invitation").hidden = true;
  $("choose").textContent = "Another picture";
  $("answers").replaceChildren();
  $("status").textContent = "The picture is ready. Ask a question.";
  select(null, null);
  $("question").focus();
}

function select(card, map) {
  attention = map;
  for (const other of $("answers").children) {
    const button = other.querySelector(".look");
    other.classList.toggle("current", other === card);
    button.setAttribute("aria-pressed", other === card);
    button.textContent = other === card ? "Shown on the picture" : "Show where it looked";
  }
  if (map) {
    $("heat").src = map.image;
    $("top").textContent = map.top.toFixed(1);
    $("colours").style.background = map.scale;
  }
  drawAttention();
}

function drawAttention() {
  $("toggle").hidden = !attention;
  $("heat").hidden = $("scale").hidden = !attention || !$("show-heat").checked;
}

function fill(card, reply) {
  const sure = reply.prediction !== null;
  const verdict = card.querySelector(".verdict");
  const [answer, detail] = verdict.children;
  answer.textContent = sure ? reply.prediction : "Not sure";
  detail.textContent = `${sure ? "" : "at best "}${percent(reply.confidence)} confidence`;
  verdict.hidden = false;
  card.classList.toggle("unsure", !sure);
  card.querySelector(".waiting").remove();
  for (const { answer, probability } of reply.answers) {
    if (reply.unscored.includes(answer)) continue;
    const rank = copyOf("rank");
    rank.firstElementChild.textContent = answer;
    rank.querySelector("i").style.width = `${100 * probability}%`;
    rank.lastElementChild.textContent = percent(probability);
    card.querySelector(".ranking").append(rank);
  }
  const look = card.querySelector(".look");
  for (const [words, title] of [
    [reply.unknown_words, "The model does not know these words"],
    [reply.unscored, "Never training answers, so not considered"],
  ]) {
    const note = { className: "caution", textContent: `${title}: ${words.join(", ")}.` };
    if (words.length) look.before(Object.assign(document.createElement("p"), note));
  }
  look.hidden = !reply.attention;
  look.addEventListener("click", () => {
    $("show-heat").checked = true;
    select(card, reply.attention);
    $("stage").scrollIntoView({ block: "nearest" });
  });
  $("status").textContent = `${answer.textContent}, ${detail.textContent}.`;
}

async function ask() {
  const question = $("question").value.trim();
  if (!question) return complain("Type a question first.");
  const before = shown;
  if (arriving) {
    while (arriving) await arriving;
    if (shown === before) return; // it was refused, and the question was meant for it
  }
  if (!shown) return complain("Add a picture first: drop it, paste it or choose it.");
  const { file, key } = shown;
  const fields = { question, choices: $("options").open ? $("choices").value : "", explain: 1 };
  const card = copyOf("card");
  card.querySelector(".asked").textContent = question;
  complain("");
  $("answers").prepend(card);
  $("answers").children[MOST_CARDS]?.remove();
  $("empty").hidden = true;
  $("question").value = "";
  $("status").textContent = "Answering.";
  try {
    const reply = await post("api/ask", { ...fields, picture: key }).catch((error) => {
      if (error.status !== GONE) throw error;
      return post("api/ask", { ...fields, image: file });
    });
    if (!card.isConnected) return; // another picture has come
    fill(card, reply);
    select(card, reply.attention);
  } catch (error) {
    if (!card.isConnected) return;
    card.remove();
    $("question").value ||= question;
    complain(error.message);
  }
}

$("form").addEventListener("submit", (event) => {
  event.preventDefault();
  ask();
});
$("file").addEventListener("change", ({ target }) => {
  if (target.files.length) take(target.files[0]);
  target.value = ""; // so that the same file can be chosen again
});
$("picture").addEventListener("load", ({ target }) => {
  $("frame").style.setProperty("--ratio", target.naturalWidth / target.naturalHeight);
});
$("show-heat").addEventListener("change", drawAttention);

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
    else complain("That was not a file. Save the picture and drop the file, or copy it and paste it.");
  });
}

fetch("api/health")
  .then((response) => response.json())
  .then(({ run, answers }) => {
    $("model").textContent = `${run} · ${answers.toLocaleString("en")} answers learnt`;
  })
  .catch(() => complain("The server does not answer. Is “pipeline serve” still running?"));
