"""An agent loop on OpenAI's chat completions. It needs `pip install openai` and OPENAI_API_KEY."""

import json

from openai import OpenAI
from shop import QUESTION, TOOLS
from toolcell import Sandbox

client = OpenAI()
messages = [{"role": "user", "content": QUESTION}]

with Sandbox(tools=TOOLS) as box, box.session() as session:
    tools = [session.tool_definition(format="openai")]
    for _ in range(10):
        reply = client.chat.completions.create(model="gpt-5.5", messages=messages, tools=tools).choices[0].message
        if not reply.tool_calls:
            print(reply.content)
            break
        messages.append(reply)
        for call in reply.tool_calls:
            result = session.execute(json.loads(call.function.arguments)["code"])
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result.for_model()})
    else:
        raise SystemExit("no answer after 10 turns")
