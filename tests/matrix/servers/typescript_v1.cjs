// The lab on version 1 of the TypeScript SDK, with sessions and the tasks of 2025-11-25.
// Options: `resumable` gives its streams event ids, and `json` answers without streams.

const { randomUUID } = require("node:crypto");
const { InMemoryEventStore } = require("@modelcontextprotocol/sdk/examples/shared/inMemoryEventStore.js");
const { InMemoryTaskStore } = require("@modelcontextprotocol/sdk/experimental/tasks/stores/in-memory.js");
const { McpServer } = require("@modelcontextprotocol/sdk/server/mcp.js");
const { StreamableHTTPServerTransport } = require("@modelcontextprotocol/sdk/server/streamableHttp.js");
const { listen, operate, options, tool } = require("./lab.cjs");

const sessions = new Map();
const running = new Map();

// The SDK only marks a task as cancelled. Stopping the work is left to the store.
class CancellingStore extends InMemoryTaskStore {
  async updateTaskStatus(taskId, status, ...rest) {
    await super.updateTaskStatus(taskId, status, ...rest);
    if (status === "cancelled") running.get(taskId).abort();
  }
}
const tasks = new CancellingStore();

const flash = {
  async createTask(args, { taskStore, taskRequestedTtl }) {
    const task = await taskStore.createTask({ ttl: taskRequestedTtl });
    running.set(task.taskId, new AbortController());
    operate(args, running.get(task.taskId).signal)
      .then((result) => taskStore.storeTaskResult(task.taskId, "completed", result))
      .catch(console.error);
    return { task };
  },
  getTask: (_, { taskId, taskStore }) => taskStore.getTask(taskId),
  getTaskResult: (_, { taskId, taskStore }) => taskStore.getTaskResult(taskId),
};

async function openSession() {
  const capabilities = { tasks: { cancel: {}, requests: { tools: { call: {} } } } };
  const server = new McpServer({ name: "lab", version: "1.0" }, { capabilities, taskStore: tasks });
  const execution = { taskSupport: "required" };
  server.experimental.tasks.registerToolTask("flash", { ...tool, execution }, flash);
  server.registerTool("burn_in", tool, (args, { signal }) => operate(args, signal));
  const transport = new StreamableHTTPServerTransport({
    sessionIdGenerator: randomUUID,
    eventStore: options.includes("resumable") ? new InMemoryEventStore() : undefined,
    enableJsonResponse: options.includes("json"),
    onsessioninitialized: (id) => sessions.set(id, transport),
    onsessionclosed: (id) => sessions.delete(id),
  });
  await server.connect(transport);
  return transport;
}

listen(async (request, response) => {
  const id = request.headers["mcp-session-id"];
  const transport = id ? sessions.get(id) : await openSession();
  if (transport) await transport.handleRequest(request, response);
  else response.writeHead(404).end();
});
