// What the two TypeScript servers share. Their arguments begin with a port and the journal.

const { appendFileSync } = require("node:fs");
const { createServer } = require("node:http");
const { setTimeout: sleep } = require("node:timers/promises");
const { z } = require("zod");

const [port, journal, ...options] = process.argv.slice(2);
const runs = new Map();

const tool = {
  description: "Operate a board.",
  inputSchema: z.object({ board: z.string(), seconds: z.number().default(1), size: z.number().default(0) }),
};

async function operate({ board, seconds, size }, signal) {
  const run = (runs.get(board) ?? 0) + 1;
  runs.set(board, run);
  const record = (state) => appendFileSync(journal, JSON.stringify({ board, run, state }) + "\n");

  record("started");
  try {
    await sleep(seconds * 1000, undefined, { signal });
  } catch (error) {
    record("cancelled");
    throw error;
  }
  record("finished");
  const lines = Array.from({ length: size / 64 }, (_, line) => "\n" + String(line).padStart(63, "0"));
  return { content: [{ type: "text", text: `Run ${run} on ${board}${lines.join("")}` }] };
}

const listen = (handler) => createServer(handler).listen(Number(port), "127.0.0.1");

module.exports = { listen, operate, options, tool };
