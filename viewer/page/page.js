// The page's own controls, and which source the viewer shows.

import init, { Page } from "./laguna-demo.js";
import { attach, replay, run } from "./sources.js";

const element = (id) => document.getElementById(id);
const settings = new URLSearchParams(location.search);

/** What a source tells the user. */
const tell = {
  /** `share` is from 0 to 1, or null if it is not known. Without it, there is nothing to wait for. */
  status(text, share) {
    element("status").textContent = text;
    element("progress").hidden = share === undefined;
    element("cancel").hidden = share === undefined || !source;
    if (share == null) element("progress").removeAttribute("value");
    else element("progress").value = share;
  },
  alert(text) {
    element("alert").textContent = text;
  },
  answer({ text, tokens }) {
    element("answer").textContent = text;
    element("answer").dataset.tokens = JSON.stringify(tokens);
  },
  needsKey() {
    showForm(true);
    element("key").focus();
  },
};

let program, page, source;

/** Ends the last source, and calls `start` with what the next one needs. */
function show(start) {
  source?.close();
  tell.alert("");
  tell.answer({ text: "" });
  source = {};
  source = start({ page, program, settings, tell });
}

function showForm(isShown) {
  element("server").hidden = !isShown;
  element("attach").ariaExpanded = isShown;
}

function showServer() {
  showForm(false);
  show((parts) => attach(parts, element("address").value, element("key").value.trim()));
}

async function showFiles(files) {
  if (!page || files.length === 0) return;
  const start = await files[0].slice(0, 64).text().catch(() => "");
  if (start.startsWith("GGUF")) show((parts) => run(parts, files));
  else if (/^\s*\{\s*"header"/.test(start)) show((parts) => replay(parts, files[0]));
  else tell.alert(`${files[0].name} is neither a GGUF model nor a recording from --trace-file.`);
}

async function download() {
  const reply = await fetch("laguna-demo_bg.wasm");
  if (!reply.ok) throw new Error(`the download has HTTP status ${reply.status}`);
  // A compressed reply does not tell how much will come of it.
  const total = reply.headers.has("content-encoding") ? 0 : Number(reply.headers.get("content-length"));
  let received = 0;
  const counter = new TransformStream({
    transform(bytes, next) {
      received += bytes.length;
      tell.status(`Downloading the program: ${(received / 1e6).toFixed(0)} MB`, total ? received / total : null);
      next.enqueue(bytes);
    },
  });
  const headers = { "content-type": "application/wasm" };
  return WebAssembly.compileStreaming(new Response(reply.body.pipeThrough(counter), { headers }));
}

function save(name, contents) {
  const href = URL.createObjectURL(new Blob([contents], { type: "application/json" }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

element("builtin").onclick = () => show((parts) => run(parts, []));
element("open").onclick = () => element("files").click();
element("files").onchange = ({ target }) => {
  showFiles([...target.files]);
  target.value = "";
};
element("attach").onclick = () => showForm(element("server").hidden);
element("server").onsubmit = (event) => {
  event.preventDefault();
  showServer();
};
element("cancel").onclick = () => {
  source.close();
  source = undefined;
  page.status("stopped", "Loading was cancelled.");
  tell.status("Loading was cancelled.");
  element("open").focus();
};
for (const kind of ["dragover", "drop"]) {
  const take = (event) => {
    event.preventDefault();
    // The canvas would read a dropped file into memory, whole.
    event.stopPropagation();
    if (kind === "drop") showFiles([...event.dataTransfer.files]);
  };
  addEventListener(kind, take, { capture: true });
}
// The canvas keeps Tab for its own controls, so another key has to leave it.
const leave = ({ key, target }) => {
  if (key === "Escape" && !target.closest("header")) setTimeout(() => element("builtin").focus(), 100);
};
addEventListener("keydown", leave, { capture: true });

try {
  program = await download();
  await init({ module_or_path: program });
  page = await Page.start(element("viewer"), {
    ask: (prompt, body) => source.ask(prompt, body),
    stop: () => source?.stop(),
    save,
    shade: (isDark) => (document.documentElement.style.colorScheme = isDark ? "dark" : "light"),
  });
  document.querySelectorAll("nav button").forEach((button) => (button.disabled = false));
  if (document.documentElement.dataset.source === "server") {
    element("address").value = new URL("..", location).href;
    showServer();
  } else {
    show((parts) => run(parts, []));
  }
} catch (error) {
  tell.status("The viewer did not start.");
  tell.alert(`It needs WebAssembly with SIMD, and WebGL: ${error.message ?? error}`);
}
