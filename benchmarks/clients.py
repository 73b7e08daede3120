"""Has agent libraries finish a task with a tool, given nothing but the address of a running server.

    pip install anthropic openai-agents 'pydantic-ai-slim[openai]'
    localspec serve & python benchmarks/clients.py

They keep their hosted models' names. Tracing is off. Exits with 1 unless each reports what its tool returned.
"""

import argparse
import os
import sys
from collections.abc import Callable

TASK = "Use the tool to look up the weather in Oslo, then tell me the temperature."
DEGREES = "17"
asked: list[str] = []


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    asked.append(city)
    return f"It is {DEGREES} degrees Celsius in {city}."


def openai_agents() -> str:
    from agents import Agent, Runner, function_tool

    return str(
        Runner.run_sync(Agent(name="Assistant", tools=[function_tool(get_weather)]), TASK).final_output
    )


def pydantic_ai() -> str:
    from pydantic_ai import Agent

    return str(Agent("openai:gpt-5", tools=[get_weather]).run_sync(TASK).output)


def anthropic() -> str:
    from anthropic import Anthropic, beta_tool

    fields = {"model": "claude-sonnet-4-5", "max_tokens": 200, "tools": [beta_tool(get_weather)]}
    runner = Anthropic().beta.messages.tool_runner(messages=[{"role": "user", "content": TASK}], **fields)
    return "".join(block.text for block in runner.until_done().content if block.type == "text")


def finishes(client: Callable[[], str]) -> bool:
    asked.clear()
    try:
        answer = client()
    except Exception as error:
        answer = repr(error)
        asked.clear()
    done = "Oslo" in asked and DEGREES in answer
    print(
        f"{client.__name__}: {'finished' if done else 'FAILED'}; asked for {asked}; said {answer!r}",
        flush=True,
    )
    return done


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--url", default="http://127.0.0.1:7732")
    url = parser.parse_args().url
    os.environ.update(OPENAI_BASE_URL=f"{url}/v1", ANTHROPIC_BASE_URL=url, OPENAI_AGENTS_DISABLE_TRACING="1")
    os.environ.update(OPENAI_API_KEY="none", ANTHROPIC_API_KEY="none")
    sys.exit(sum(not finishes(client) for client in (openai_agents, pydantic_ai, anthropic)) > 0)


if __name__ == "__main__":
    main()
