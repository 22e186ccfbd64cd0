"""The clauses of the contract that need no script, against llama.cpp's own server.

`llama-server` must be on the PATH, or named by LLAMA_SERVER. conda-forge has it as `llama.cpp`.
"""

import asyncio
import os
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import suppress
from typing import Literal

import dspy
import pytest

import stratagem as sg
from stratagem.runtime.local.weights import find_gguf
from support.agents import add

pytestmark = pytest.mark.real_model

TASK, QUESTION = "question -> answer: int", "What is 20 plus 22?"
PATTERNS = {
    "ZeroShot": lambda **options: sg.ZeroShot(TASK, **options),
    "ChainOfThought": lambda **options: sg.ChainOfThought(TASK, **options),
    "ReAct": lambda **options: sg.ReAct(TASK, tools=[add], **options),
    "native ReAct": lambda **options: sg.ReAct(
        "question -> answer", tools=[add], native_tools=True, **options
    ),
    "LLMCompiler": lambda **options: sg.LLMCompiler(TASK, tools=[add], **options),
}


class Sort(dspy.Signature):
    text: str = dspy.InputField()
    size: Literal["小", "大"] = dspy.OutputField()


@pytest.fixture(scope="module")
def url():
    if not (program := os.getenv("LLAMA_SERVER") or shutil.which("llama-server")):
        pytest.skip("llama-server is not installed. .ci/run installs it.")
    _, weights = find_gguf("ibm-granite/granite-4.0-350m", None)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = f"--host 127.0.0.1 --port {port} --ctx-size 2048 --parallel 1 --threads 1 --jinja"
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    command = [program, "--model", weights, *options.split()]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with suppress(OSError), direct.open(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.kill()


@pytest.fixture(params=["connect", "stock"], autouse=True)
def lm(request, url):
    options = {"temperature": 0, "max_tokens": 200, "cache": False}
    if request.param == "connect":
        model = sg.connect("m", base_url=url, **options)
    else:
        model = dspy.LM("hosted_vllm/m", api_base=url, api_key="none", **options)
    with dspy.context(lm=model):
        yield model


@pytest.mark.parametrize("name", PATTERNS)
def test_answers_records_the_run_and_keeps_a_call_limit(name):
    list(events := sg.stream(PATTERNS[name](budget=sg.Budget(calls=4)), question=QUESTION))
    out = events.result
    assert "42" in str(out.answer)
    assert 0 < out.run.usage.calls <= 4
    assert out.run.usage.tokens > 0
    assert not out.run.usage.estimated


def test_sync_and_async_keep_to_the_schema_in_chinese():
    program = sg.ZeroShot(Sort)
    assert program(text="大象").size in ("小", "大")
    assert asyncio.run(program.acall(text="蚂蚁")).size in ("小", "大")


def test_an_overflow_is_recognised():
    with pytest.raises(dspy.ContextWindowExceededError):
        sg.ZeroShot(TASK)(question="word " * 3000)
