// The lab on version 2 of the TypeScript SDK, with its Tasks extension.

const { toNodeHandler } = require("@modelcontextprotocol/node");
const { McpServer, createMcpHandler } = require("@modelcontextprotocol/server");
const { InMemoryTaskStore, TasksExtension } = require("@modelcontextprotocol/server/ext/tasks");
const { listen, operate, tool } = require("./lab.cjs");

const store = new InMemoryTaskStore();

function createServer() {
  const tasks = new TasksExtension(store);
  const server = new McpServer({ name: "lab", version: "1.0" }, { extensions: [tasks] });
  server.registerTool("flash", tool, async (args, context) => {
    const task = await tasks.create(context);
    const handle = store.handle(task.taskId);
    operate(args, handle.signal)
      .then((result) => handle.complete(result))
      .catch(console.error);
    return task;
  });
  server.registerTool("burn_in", tool, (args, context) => operate(args, context.mcpReq.signal));
  return server;
}

listen(toNodeHandler(createMcpHandler(createServer)));
