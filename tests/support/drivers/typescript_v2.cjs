// Drives version 2 of the TypeScript client. With the argument `modern`, it speaks 2026-07-28 to a server that can.

const { Client, StreamableHTTPClientTransport } = require("@modelcontextprotocol/client");
const { requestOptions, run } = require("./job.cjs");

const versionNegotiation = { mode: process.argv.includes("modern") ? "auto" : "legacy" };

run(async (job) => {
  const client = new Client({ name: "typescript-driver", version: "1.0" }, { versionNegotiation });
  client.onerror = (error) => console.error(job.arguments.board, String(error));
  await client.connect(new StreamableHTTPClientTransport(new URL(job.url)));
  await client.listTools();
  return {
    call: (signal) => client.callTool({ name: job.tool, arguments: job.arguments }, requestOptions(job, signal)),
    close: () => client.close(),
  };
});
