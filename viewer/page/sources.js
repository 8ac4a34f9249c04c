// Where a trace comes from: a model in a worker, a server, or a file. Each gives an object with
// `close`, after which it tells nothing more, and with `ask` and `stop` if it takes prompts.

const RETRY_MS = 500;
/** An idle server sends something every ten seconds, so this much silence means that it is gone. */
const LONGEST_SILENCE_MS = 25_000;

const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

async function* pieces(stream) {
  const reader = stream.getReader();
  try {
    for (let read; !(read = await reader.read()).done; ) yield read.value;
  } finally {
    reader.cancel().catch(() => {});
  }
}

/** The address's `prompt`, with its settings. */
function linkedPrompt(settings) {
  const number = (name) => (settings.has(name) ? Number(settings.get(name)) : undefined);
  return JSON.stringify({
    text: settings.get("prompt"),
    temperature: number("temperature"),
    max_tokens: number("max_tokens"),
    draft_count: settings.has("drafts") ? { Fixed: number("drafts") } : undefined,
  });
}

/** A GGUF's parts, or with none the built-in model. */
export function run({ page, program, settings, tell }, files) {
  const name = files[0]?.name ?? "the toy model";
  page.begin(true, files.length === 0);
  page.status("loading");
  tell.status(`Reading ${name}, and checking the device…`, null);
  let hasPrompt = settings.has("prompt") || files.length === 0;
  try {
    if (settings.has("prompt")) page.ask(linkedPrompt(settings));
    else if (hasPrompt) page.ask_examples();
  } catch (error) {
    hasPrompt = false;
    tell.alert(`The link's prompt cannot be used: ${error.message}`);
  }

  const worker = new Worker("worker.js", { type: "module" });
  let device;
  const close = () => {
    worker.onmessage = worker.onerror = null;
    worker.terminate();
  };
  const handlers = {
    loading(share) {
      if (share < 1) tell.status(`Loading ${name}: ${Math.floor(100 * share)}%`, share);
      else tell.status("Compiling kernels…", null);
    },
    ready({ header, description }) {
      device = description;
      page.push(header);
      page.status("live");
      if (hasPrompt) tell.status("Waiting for the first token…", null);
      else tell.status(device);
    },
    step(line) {
      page.push(line);
      if (hasPrompt) tell.status(device);
      hasPrompt = false;
    },
    answer(answer) {
      tell.status(device);
      tell.answer(answer);
      page.settle(answer.error);
    },
    failure(reason) {
      close();
      page.status("stopped", reason);
      page.settle();
      tell.status("No model is running.");
      tell.alert(device ? `The device failed: ${reason}. Load a model to go on.` : `Cannot load ${name}: ${reason}`);
    },
  };
  worker.onmessage = ({ data: [kind, news] }) => handlers[kind](news);
  worker.onerror = (event) => {
    event.preventDefault();
    handlers.failure(event.message ?? "the worker did not start");
  };
  worker.postMessage(["load", { program, files, settings: Object.fromEntries(settings) }]);
  return {
    close,
    ask: (prompt) => worker.postMessage(["ask", prompt]),
    stop: () => worker.postMessage(["stop"]),
  };
}

export function replay({ page, tell }, file) {
  let isClosed = false;
  const read = async () => {
    let [done, fault] = [0];
    try {
      for await (const bytes of pieces(file.stream())) {
        // Lets a frame be drawn.
        await pause(0);
        if (isClosed) return;
        page.push(bytes);
        tell.status(`Reading ${file.name}…`, (done += bytes.length) / file.size);
      }
      if (!isClosed) page.finish();
    } catch (error) {
      fault = error.message;
    }
    if (isClosed) return;
    page.status("read", fault);
    tell.status(`Showing the recording ${file.name}.`);
    if (fault) tell.alert(`The rest of ${file.name} is missing: ${fault}`);
  };
  page.begin(false, true);
  page.status("reading");
  read();
  return { close: () => (isClosed = true) };
}

/** The message of an error in OpenAI's form. */
function errorMessage(json) {
  try {
    return JSON.parse(json).error?.message;
  } catch {
    return undefined;
  }
}

export function attach({ page, tell }, address, key) {
  const base = address.replace(/\/+$/, "").replace(/\/(trace|v1|viewer)$/, "");
  const closer = new AbortController();
  let asking;

  const request = async (path, stopper, options) => {
    const headers = key ? { authorization: `Bearer ${key}` } : {};
    const signal = AbortSignal.any([closer.signal, stopper.signal]);
    const reply = await fetch(base + path, { ...options, headers, signal, redirect: "error" });
    if (reply.ok) return reply;
    const message = errorMessage(await reply.text()) ?? `HTTP status ${reply.status}`;
    throw Object.assign(new Error(message), { status: reply.status });
  };

  /** Always ends in an error. */
  const followOnce = async () => {
    const silence = new AbortController();
    const watch = () => setTimeout(() => silence.abort(), LONGEST_SILENCE_MS);
    let timer = watch();
    try {
      const reply = await request("/trace", silence);
      tell.alert("");
      tell.status(`Attached to ${base}.`);
      for await (const bytes of pieces(reply.body)) {
        closer.signal.throwIfAborted();
        clearTimeout(timer);
        timer = watch();
        page.push(bytes);
        page.status("live");
      }
    } finally {
      clearTimeout(timer);
    }
    throw new Error("the server closed the connection");
  };

  const follow = async () => {
    for (;;) {
      const error = await followOnce().catch((error) => error);
      if (closer.signal.aborted) return;
      tell.status(`Not attached to ${base}.`);
      if (error.status >= 400 && error.status < 500) {
        const reason = error.status === 401 ? "The API key is wrong or missing." : error.message;
        page.status("stopped", reason);
        tell.alert(reason);
        return tell.needsKey();
      }
      page.status(error.status === 503 ? "loading" : "disconnected", error.message);
      // A browser does not tell a refused origin from a server that is away.
      const isOwn = base.startsWith(`${location.origin}/`) || base === location.origin;
      const hint = isOwn ? "" : ` If it is running, start it with --allowed-origins ${location.origin}, or open its own /viewer.`;
      tell.alert(error.status ? error.message : `The server cannot be reached; trying again.${hint}`);
      await pause(RETRY_MS);
    }
  };

  const ask = async (body) => {
    const stopper = (asking = new AbortController());
    let failure;
    try {
      const reply = await request("/v1/chat/completions", stopper, { method: "POST", body });
      const frames = (await reply.text()).split("\n").map((line) => line.replace(/^data: /, ""));
      failure = frames.map(errorMessage).find(Boolean);
    } catch (error) {
      failure = stopper.signal.aborted ? undefined : error.message;
    }
    if (!closer.signal.aborted) page.settle(failure);
  };

  page.begin(true, false);
  tell.status(`Attaching to ${base}…`);
  follow();
  return { close: () => closer.abort(), ask: (_, body) => ask(body), stop: () => asking?.abort() };
}
