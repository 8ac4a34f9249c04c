// Loads a model and steps it, away from the thread that draws. To cancel, the page ends this worker.

import init, { Model } from "./laguna-demo.js";

let model;
let isStopped = false;

const tell = (kind, news) => postMessage([kind, news]);

/** Lets messages in. A timer would wait 4 ms, which is longer than some steps. */
function takeTurn() {
  const { port1, port2 } = new MessageChannel();
  return new Promise((resolve) => {
    port1.onmessage = () => resolve(port1.close());
    port2.postMessage(null);
  });
}

const handlers = {
  async load({ program, files, settings }) {
    const { memory } = await init({ module_or_path: program });
    const adapter = settings.backend === "cpu" ? null : await navigator.gpu?.requestAdapter();
    const options = JSON.stringify({
      backend: adapter ? (settings.backend ?? "auto") : "cpu",
      is_exact: settings.precision === "exact",
      memory: settings.memory ? Math.round(settings.memory * 2 ** 20) : null,
    });
    model = await Model.load(files, options, (share) => tell("loading", share));

    const { vendor, architecture, description } = adapter?.info ?? {};
    const gpu = `WebGPU (${description || [vendor, architecture].join(" ").trim() || "an unnamed GPU"})`;
    let where = gpu;
    if (settings.backend === "cpu") where = "the CPU, as asked";
    else if (!adapter) where = "the CPU, since this browser offers no WebGPU";
    else if (model.is_on_cpu()) where = `the CPU, since ${gpu} is only software or failed its check`;
    // For whoever has the browser's tools open.
    self.memory = memory;
    tell("ready", { header: model.header(gpu), description: `Running on ${where}. Nothing leaves your machine.` });
  },

  async ask(prompt) {
    isStopped = false;
    try {
      model.start(prompt);
    } catch (refusal) {
      return tell("answer", { text: "", error: refusal.message });
    }
    while (!model.is_idle()) {
      tell("step", await model.step());
      await takeTurn();
      if (isStopped) model.stop();
    }
    tell("answer", JSON.parse(model.answer()));
  },

  async stop() {
    isStopped = true;
  },
};

onmessage = ({ data: [kind, news] }) =>
  handlers[kind](news).catch((error) => tell("failure", error.message ?? String(error)));
// A panic inside a future is thrown outside its promise.
onunhandledrejection = ({ reason }) => tell("failure", `laguna-rt has a bug, or ran out of memory (${reason})`);
