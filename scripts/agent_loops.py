"""A two-turn tool loop with each SDK, as its own docs write one. check_agents.py runs this beside them."""

import asyncio
import json
import sys

from agents import Agent, Runner, function_tool
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from openai import OpenAI

MODEL, QUESTION, DEGREES = sys.argv[1], "What is the weather in Oslo?", "17"
asked_about = []


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    asked_about.append(city)
    return f"It is cloudy and {DEGREES} degrees Celsius in {city}."


def openai_chat():
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    function = {"name": "get_weather", "description": get_weather.__doc__, "parameters": parameters}
    options = {"model": MODEL, "tools": [{"type": "function", "function": function}]}
    create, messages = OpenAI().chat.completions.create, [{"role": "user", "content": QUESTION}]
    messages.append(turn := create(messages=messages, **options).choices[0].message)
    for call in turn.tool_calls or ():
        result = get_weather(**json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return create(messages=messages, **options).choices[0].message.content


def agent():
    return Agent(name="Assistant", model=MODEL, tools=[function_tool(get_weather)])


def openai_agents():
    return Runner.run_sync(agent(), QUESTION).final_output


def openai_agents_streamed():
    async def run():
        result = Runner.run_streamed(agent(), QUESTION)
        async for _ in result.stream_events():
            pass
        return result.final_output

    return asyncio.get_event_loop().run_until_complete(run())  # the SDK's client is tied to run_sync's loop


def langchain(**options):
    weather, messages = tool(get_weather), [HumanMessage(QUESTION)]
    model = ChatOpenAI(model=MODEL, **options).bind_tools([weather])
    messages.append(turn := model.invoke(messages))
    messages += map(weather.invoke, turn.tool_calls)
    return model.invoke(messages).text


def langchain_streamed():
    return langchain(streaming=True)


def langchain_on_responses():
    return langchain(use_responses_api=True)


failed = False
for loop in (
    openai_chat,
    openai_agents,
    openai_agents_streamed,
    langchain,
    langchain_streamed,
    langchain_on_responses,
):
    asked_about.clear()
    answer = loop() or ""
    passed = any("Oslo" in city for city in asked_about) and DEGREES in answer
    failed |= not passed
    print(
        f"{'ok' if passed else 'FAILED'}: {loop.__name__} asked about {asked_about}, then said {answer!r}",
        flush=True,
    )
sys.exit(failed)
