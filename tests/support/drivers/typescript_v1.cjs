// Drives version 1 of the TypeScript SDK. With the argument `mcp-remote`, it does so over stdio, through that bridge.

const { Client } = require("@modelcontextprotocol/sdk/client/index.js");
const { StdioClientTransport } = require("@modelcontextprotocol/sdk/client/stdio.js");
const { StreamableHTTPClientTransport } = require("@modelcontextprotocol/sdk/client/streamableHttp.js");
const { ElicitRequestSchema } = require("@modelcontextprotocol/sdk/types.js");
const { requestOptions, run } = require("./job.cjs");

function signIn({ issuer, subjects: [clientId] }) {
  const { ClientCredentialsProvider } = require("@modelcontextprotocol/sdk/client/auth-extensions.js");
  return new ClientCredentialsProvider({ clientId, clientSecret: "secret", expectedIssuer: issuer });
}

function transportFor(job) {
  if (process.argv.includes("mcp-remote")) {
    const args = [require.resolve("mcp-remote/dist/proxy.js"), job.url];
    return new StdioClientTransport({ command: process.execPath, args, env: { MCP_REMOTE_CONFIG_DIR: "." } });
  }
  const options = { requestInit: { headers: job.headers }, authProvider: job.issuer ? signIn(job) : undefined };
  return new StreamableHTTPClientTransport(new URL(job.url), options);
}

run(async (job) => {
  const capabilities = job.elicitation ? { elicitation: {} } : {};
  const client = new Client({ name: "typescript-driver", version: "1.0" }, { capabilities });
  client.onerror = (error) => console.error(job.arguments.board, String(error));
  if (job.elicitation) {
    client.setRequestHandler(ElicitRequestSchema, ({ params }) => {
      job.outcome.elicitations.push(params.message);
      return job.elicitation;
    });
  }
  await client.connect(transportFor(job));
  // Listing first makes the SDK check results against their output schemas.
  await client.listTools();
  const params = { name: job.tool, arguments: job.arguments };
  return {
    call: (signal) => client.callTool(params, undefined, requestOptions(job, signal)),
    close: () => client.close(),
  };
});
