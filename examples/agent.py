"""An agent with one tool, through the `openai` client.

localspec serve -m smollm2_1_7b
python examples/agent.py "What is 1234 times 5678?"
"""

import argparse
import json
import os

from openai import OpenAI

MAX_STEPS = 4
FACTOR = {"type": "integer", "minimum": -(10**9), "maximum": 10**9}
MULTIPLY = {
    "name": "multiply",
    "description": "Multiply two whole numbers.",
    "parameters": {
        "type": "object",
        "properties": {"a": FACTOR, "b": FACTOR},
        "required": ["a", "b"],
        "additionalProperties": False,
    },
}


def ask(client: OpenAI, model: str, question: str) -> str:
    messages = [{"role": "user", "content": question}]
    # A small model tends to guess rather than call, so the first step must call. The last must answer.
    for choice in ["required", *["auto"] * (MAX_STEPS - 2), "none"]:
        answer = client.chat.completions.create(
            model=model,
            messages=messages,
            tools=[{"type": "function", "function": MULTIPLY}],
            tool_choice=choice,
            parallel_tool_calls=False,
            temperature=0,
            max_tokens=128,
        ).choices[0]
        if answer.finish_reason != "tool_calls":
            break
        messages.append(answer.message)
        for call in answer.message.tool_calls:
            arguments = json.loads(call.function.arguments)  # the server holds them to the schema
            product = arguments["a"] * arguments["b"]
            print(f"multiply({arguments['a']}, {arguments['b']}) = {product}")
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(product)})
    return answer.message.content or ""


def main() -> None:
    parser = argparse.ArgumentParser(description="An agent that can multiply.")
    parser.add_argument("question")
    parser.add_argument("--url", default="http://127.0.0.1:7732/v1")
    parser.add_argument("--model", default="default")
    options = parser.parse_args()
    with OpenAI(base_url=options.url, api_key=os.environ.get("LOCALSPEC_API_KEY", "none")) as client:
        print(ask(client, options.model, options.question))


if __name__ == "__main__":
    main()
