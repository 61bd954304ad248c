"""A Pydantic AI agent. It needs `pip install 'pydantic-ai-slim[openai]'` and OPENAI_API_KEY."""

import asyncio

from pydantic_ai import Agent, Tool
from shop import QUESTION, TOOLS
from toolcell import AsyncSandbox


async def main() -> None:
    async with AsyncSandbox(tools=TOOLS) as box, box.session() as session:

        async def execute_code(code: str) -> str:
            return (await session.execute(code)).for_model()

        description = (await session.tool_definition())["description"]
        # One at a time, since a script may use the variables of the one before it.
        agent = Agent("openai:gpt-5.5", tools=[Tool(execute_code, description=description, sequential=True)])
        print((await agent.run(QUESTION)).output)


asyncio.run(main())
