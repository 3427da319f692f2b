// Drives the tool that Vercel's AI SDK makes of an MCP server's, with no model.

const { createMCPClient } = require("@ai-sdk/mcp");
const { run } = require("./job.cjs");

run(async (job) => {
  const onUncaughtError = (error) => console.error(job.arguments.board, String(error));
  const client = await createMCPClient({ transport: { type: "http", url: job.url }, onUncaughtError });
  if (job.resource) {
    return { call: () => client.readResource({ uri: job.resource }), close: () => client.close() };
  }
  const tools = await client.tools();
  return {
    call: (abortSignal) => tools[job.tool].execute(job.arguments, { abortSignal, toolCallId: "call", messages: [] }),
    close: () => client.close(),
  };
});
