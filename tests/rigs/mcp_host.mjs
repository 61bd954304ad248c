// As mcp_host.py, for the official TypeScript client. Give it to `node --eval` in the folder where that is installed.
/* global AbortController */
import { existsSync } from "node:fs";
import { createInterface } from "node:readline";
import { clearInterval, setInterval } from "node:timers";
import { Client, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";
import { StdioClientTransport } from "@modelcontextprotocol/client/stdio";

const { protocol, command, url, token } = JSON.parse(process.argv[1]);
let changes = 0;
const client = new Client(
  { name: "test", version: "1" },
  { versionNegotiation: { mode: protocol }, listChanged: { tools: { onChanged: () => changes++ } } },
);
await client.connect(
  url
    ? new StreamableHTTPClientTransport(new URL(url), { requestInit: { headers: { Authorization: `Bearer ${token}` } } })
    : new StdioClientTransport({ command: command[0], args: command.slice(1), env: process.env }),
);

async function answer({ ask, arguments: given, cancel_at: cancelAt }) {
  if (ask === "state") return { version: client.getNegotiatedProtocolVersion(), changes };
  if (ask === "list") return client.listTools();
  const stop = new AbortController();
  const watch = setInterval(() => cancelAt && existsSync(cancelAt) && stop.abort(), 10);
  try {
    return await client.callTool({ name: "execute_code", arguments: given }, { signal: stop.signal });
  } catch (error) {
    if (stop.signal.aborted) return { cancelled: true };
    throw error;
  } finally {
    clearInterval(watch);
  }
}

for await (const line of createInterface({ input: process.stdin })) {
  console.log(JSON.stringify(await answer(JSON.parse(line)).catch((error) => ({ raised: String(error) }))));
}
await client.close();
