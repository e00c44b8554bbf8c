// An MCP server on the official SDK. With the argument `http` it serves on loopback, and prints its port.
const { createServer } = require("node:http");
const { McpServer } = require("@modelcontextprotocol/sdk/server/mcp.js");
const { SSEServerTransport } = require("@modelcontextprotocol/sdk/server/sse.js");
const { StdioServerTransport } = require("@modelcontextprotocol/sdk/server/stdio.js");
const { StreamableHTTPServerTransport } = require("@modelcontextprotocol/sdk/server/streamableHttp.js");
const { z } = require("zod");

const say = (text) => ({ content: [{ type: "text", text }] });

function build() {
  const instructions = "Call `count` before you call `rows`.";
  const server = new McpServer({ name: "test", version: "1" }, { instructions });
  let count = 0;
  server.registerTool("count", {}, () => say(`count ${++count}`));
  server.registerTool("rows", { inputSchema: { repeat: z.boolean() } }, ({ repeat }) => {
    const structuredContent = { rows: [{ name: "Ada" }, { name: "Grace" }] };
    return { ...say(repeat ? JSON.stringify(structuredContent, null, 1) : "2 rows"), structuredContent };
  });
  const inputSchema = {
    id: z.string(),
    n: z.number().int().nullable(),
    tags: z.array(z.string()).optional(),
  };
  server.registerTool("typed", { inputSchema }, (given) => say(JSON.stringify(given)));
  server.registerTool("where", {}, () => {
    const { env, argv } = process;
    const lengths = Object.fromEntries(Object.entries(env).map(([name, value]) => [name, value.length]));
    return say(JSON.stringify({ env, lengths, args: argv.slice(2), cwd: process.cwd() }));
  });
  return server;
}

const streams = new Map();

async function answer(request, response) {
  const { pathname, searchParams } = new URL(request.url, "http://localhost");
  const route = `${request.method} ${pathname}`;
  if (searchParams.has("to")) {
    response.writeHead(Number(searchParams.get("status")), { location: searchParams.get("to") }).end();
  } else if (pathname === "/mcp/") {
    response.writeHead(307, { location: "/mcp" }).end();
  } else if (pathname === "/private" && request.headers.authorization !== "Bearer right-0123456789") {
    response.writeHead(401, { "www-authenticate": 'Bearer resource_metadata="/oauth"' }).end();
  } else if (route === "GET /private-sse") {
    response.writeHead(401).end();
  } else if (pathname === "/mcp" || pathname === "/private") {
    const transport = new StreamableHTTPServerTransport({ sessionIdGenerator: undefined });
    await build().connect(transport);
    await transport.handleRequest(request, response);
  } else if (route === "GET /sse" || route === "GET /events") {
    const transport = new SSEServerTransport("/messages", response);
    streams.set(transport.sessionId, transport);
    await build().connect(transport);
  } else if (route === "GET /elsewhere") {
    response.writeHead(200, { "content-type": "text/event-stream" });
    response.write(`event: endpoint\ndata: ${searchParams.get("endpoint")}\n\n`);
  } else if (route === "POST /messages") {
    await streams.get(searchParams.get("sessionId")).handlePostMessage(request, response);
  } else {
    response.writeHead(404).end();
  }
}

if (process.argv[2] === "http") {
  const listener = createServer(answer).listen(0, "127.0.0.1", () => console.log(listener.address().port));
} else {
  build().connect(new StdioServerTransport());
}
