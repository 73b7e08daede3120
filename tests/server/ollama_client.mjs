// Uses Ollama's JavaScript client as an app would, and prints what came back.
import { createRequire } from "node:module";

const { Ollama } = createRequire(`${process.cwd()}/`)("ollama");
const client = new Ollama({ host: process.argv[2] });
const asked = JSON.parse(process.argv[3]);

let streamed = "";
for await (const part of await client.chat({ ...asked, stream: true })) streamed += part.message.content;
console.log(
  JSON.stringify({
    streamed,
    whole: (await client.chat(asked)).message.content,
    generated: (await client.generate({ ...asked, messages: undefined, prompt: "Hello world" })).response,
    names: (await client.list()).models.map((model) => model.name),
    family: (await client.show({ model: asked.model })).details.family,
    vectors: (await client.embed({ model: "embedder", input: ["a", "b"] })).embeddings.length,
    error: await client.chat({ ...asked, model: "absent" }).catch((error) => [error.status_code, error.message]),
  }),
);
