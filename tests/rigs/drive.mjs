// As drive.py, for LibreChat's client. Give it to `node --eval` in the folder where that is installed.
import { json } from "node:stream/consumers";
import { setTimeout as sleep } from "node:timers/promises";
import { createProgrammaticToolCallingTool } from "@librechat/agents";

const { url, token, code, tools, timeout } = await json(process.stdin);

// Every tool returns its name and its input, unless that asks it to fail.
const echo = (name) => ({
  async invoke(input) {
    await sleep(input.delay ?? 0);
    if (input.fail) throw new Error(input.fail);
    return { name, ...input };
  },
});
const toolCall = { toolDefs: tools, toolMap: new Map(tools.map(({ name }) => [name, echo(name)])) };
const authHeaders = token ? { Authorization: `Bearer ${token}` } : undefined;
const tool = createProgrammaticToolCallingTool({ baseUrl: url, authHeaders, runTimeoutMs: timeout });
const outcome = await tool.invoke({ code }, { toolCall }).then(
  (returned) => ({ returned: returned.content ?? returned }),
  (error) => ({ raised: error.message }),
);
console.log(JSON.stringify(outcome));
