"""An agent loop on Anthropic's messages. It needs `pip install anthropic` and ANTHROPIC_API_KEY."""

from anthropic import Anthropic
from shop import QUESTION, TOOLS
from toolcell import Sandbox

client = Anthropic()
messages = [{"role": "user", "content": QUESTION}]

with Sandbox(tools=TOOLS) as box, box.session() as session:
    tools = [session.tool_definition(format="anthropic")]
    for _ in range(10):
        reply = client.messages.create(model="claude-sonnet-5-6", max_tokens=8192, messages=messages, tools=tools)
        if reply.stop_reason != "tool_use":
            print("".join(block.text for block in reply.content if block.type == "text"))
            break
        results = []
        for call in (block for block in reply.content if block.type == "tool_use"):
            result = session.execute(call.input["code"])
            text, failed = result.for_model(), result.status != "success"
            results.append({"type": "tool_result", "tool_use_id": call.id, "content": text, "is_error": failed})
        messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    else:
        raise SystemExit("no answer after 10 turns")
