const chooser = document.querySelector("input");
const answer = document.querySelector("#answer");
let latest;

async function show(file) {
  if (!file) return;
  latest = file;
  const body = new FormData();
  body.append("image", file);
  answer.ariaBusy = true;
  const reply = await ask(body);
  if (file !== latest) return;
  answer.ariaBusy = false;
  // The server has escaped every name in its piece of the page.
  if (reply.piece) answer.innerHTML = reply.piece;
  else answer.replaceChildren(Object.assign(document.createElement("p"), {className: "card error", textContent: reply.error}));
}

async function ask(body) {
  try {
    const response = await fetch("draw", {method: "POST", body});
    return response.ok ? {piece: await response.text()} : await response.json();
  } catch {
    return {error: "The server did not answer."};
  }
}

chooser.onchange = () => {
  show(chooser.files[0]);
  chooser.value = "";
};
document.onpaste = (event) => show(event.clipboardData.files[0]);
document.ondragover = (event) => {
  event.preventDefault();
  document.body.classList.add("over");
};
document.ondragleave = () => document.body.classList.remove("over");
document.ondrop = (event) => {
  event.preventDefault();
  document.body.classList.remove("over");
  show(event.dataTransfer.files[0]);
};
