"""One contender of `frameworks.py`, in a process of its own: `agent.py NAME URL`.

Each line of input orders some runs, and is answered with the seconds that they took.
"""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor

TASK = "question -> answer"
MODEL, KEY = "scripted", "none"
tool_seconds, looked_up = 0.0, []


def look_up(key: str) -> str:
    """Returns the entry under a key.

    Args:
        key: The entry's key.
    """
    if tool_seconds:
        time.sleep(tool_seconds)
    looked_up.append(key)
    return f"entry{len(looked_up)}:" + " word" * 40


def ours(pattern):
    def make(url):
        import dspy

        import stratagem as sg

        dspy.configure(lm=sg.connect(MODEL, base_url=url, api_key=KEY))
        agent = getattr(sg, pattern)(TASK, tools=[sg.Tool(look_up, side_effects=False)])
        return lambda question: agent(question=question).answer

    return make


def configured_dspy(url):
    """With native tool calls, and without the cache, which would answer every repeat."""
    import dspy
    from dspy import lm15

    access = lm15.AccessPolicy(provider=MODEL, base_url=url, auth_modes=("bearer",))
    lm15.register_provider(
        lm15.ProviderDefinition.chat(access, compat=lm15.OpenAIChatCompat()),
        supports=lm15.ModelSupport(function_calling=True, response_schema=True),
    )
    dspy.configure(lm=dspy.LM(f"{MODEL}/{MODEL}", api_base=url, api_key=KEY, cache=False))
    return dspy


def dspy_predict(url):
    predict = configured_dspy(url).Predict(TASK)
    return lambda question: predict(question=question).answer


def dspy_react(url):
    agent = configured_dspy(url).ReAct(TASK, tools=[look_up])
    return lambda question: agent(question=question).answer


def langchain(url):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model=MODEL, base_url=url, api_key=KEY)
    agent, config = create_agent(model, tools=[look_up]), {"max_concurrency": 16}
    return lambda question: agent.invoke({"messages": [question]}, config)["messages"][-1].content


def pydantic_ai(url):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    model = OpenAIChatModel(MODEL, provider=OpenAIProvider(base_url=url, api_key=KEY))
    agent = Agent(model, tools=[look_up])
    return lambda question: agent.run_sync(question).output


def smolagents(url):
    from smolagents import LogLevel, OpenAIModel, ToolCallingAgent, tool

    model = OpenAIModel(MODEL, api_base=url, api_key=KEY)
    options = {"verbosity_level": LogLevel.OFF, "max_tool_threads": 16}
    return ToolCallingAgent([tool(look_up)], model, **options).run


def bare_client(url):
    from openai import OpenAI

    chat, pool = OpenAI(base_url=url, api_key=KEY).chat.completions, ThreadPoolExecutor(16)
    parameters = {"type": "object", "properties": {"key": {"type": "string"}}, "required": ["key"]}
    about = {"name": "look_up", "description": "Returns the entry under a key."}
    tools = [{"type": "function", "function": about | {"parameters": parameters}}]

    def observe(call):
        result = look_up(**json.loads(call.function.arguments))
        return {"role": "tool", "tool_call_id": call.id, "content": result}

    def run(question):
        messages = [{"role": "user", "content": question}]
        while True:
            reply = chat.create(model=MODEL, messages=messages, tools=tools).choices[0].message
            if not reply.tool_calls:
                return reply.content
            messages += [reply.to_dict(), *pool.map(observe, reply.tool_calls)]

    return run


OURS = {name: ours(name) for name in ("ReAct", "ReWOO", "LLMCompiler")}
PEERS = {
    "dspy.ReAct": dspy_react,
    "LangChain": langchain,
    "Pydantic AI": pydantic_ai,
    "smolagents": smolagents,
    "openai": bare_client,
    "dspy.Predict": dspy_predict,
}

if __name__ == "__main__":
    replies, sys.stdout, started = sys.stdout, sys.stderr, time.perf_counter()
    answer = (OURS | PEERS)[sys.argv[1]](sys.argv[2])
    print(json.dumps({"wall": time.perf_counter() - started}), file=replies, flush=True)
    for order in map(json.loads, sys.stdin):
        tool_seconds, cpu, wall = order["tool_seconds"], time.process_time(), time.perf_counter()
        for _ in range(order["runs"]):
            looked_up.clear()
            assert (answer(order["question"]), len(looked_up)) == ("done", order["look_ups"])
        spent = {"cpu": time.process_time() - cpu, "wall": time.perf_counter() - wall}
        print(json.dumps(spent), file=replies, flush=True)
