// Gives WGSL to Tint, Chrome's compiler. No GPU is needed. With the argument `pipelines` it also makes
// a pipeline of each shader, which must then be within WebGPU's default limits.
//
// It reads a JSON array of [name, source], prints a line for each shader that is refused, and last
// "N accepted". NODE_PATH must lead to the npm package `webgpu`.

const { readFileSync } = require("node:fs");
const { pathToFileURL } = require("node:url");

async function main() {
  const { create } = await import(pathToFileURL(require.resolve("webgpu")));
  const gpu = create(["backend=null"]);
  const adapter = await gpu.requestAdapter();
  const device = await adapter.requestDevice({ requiredFeatures: ["subgroups"] });
  let accepted = 0;
  for (const [name, code] of JSON.parse(readFileSync(0, "utf8"))) {
    device.pushErrorScope("validation");
    const module = device.createShaderModule({ code });
    if (process.argv[2] === "pipelines") device.createComputePipeline({ layout: "auto", compute: { module } });
    const error = await device.popErrorScope();
    if (error) console.log(`${name}: ${JSON.stringify(error.message)}`);
    else accepted++;
  }
  // The package keeps Node running for as long as `gpu` lives, and crashes if it is collected sooner.
  globalThis.gpu = gpu;
  process.stdout.write(`${accepted} accepted\n`, () => process.exit(0));
}

main();
