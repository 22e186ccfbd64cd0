"""A compiled program behind FastAPI, with its steps and text streamed as server-sent events.

pip install fastapi uvicorn
python examples/serve.py program.json --model NAME --base-url URL
curl -N http://127.0.0.1:8000/steps --json '{"question": "What is 17 times 23?"}'
"""

import argparse
import json
from typing import Any

import uvicorn
from fastapi import FastAPI
from fastapi.encoders import jsonable_encoder
from fastapi.responses import JSONResponse, StreamingResponse

import stratagem as sg


def make_app(program, lm):
    """One program serves every request. A client that hangs up on `/steps` cancels its run."""
    app = FastAPI()
    program.set_lm(lm)
    program.budget = program.budget or sg.Budget(calls=20, seconds=60)

    def answer(out):
        """A history is the client's to send back, so a client can change it."""
        history = {"history": out.run.history} if out.run.history else {}
        return {"outputs": dict(out), "stop_reason": out.run.stop_reason, **history}

    def failure(error):
        """A model's error names the server, which is none of the client's business."""
        bad_input = isinstance(error, sg.InputError)
        return {
            "error": str(error) if bad_input else type(error).__name__
        }, 422 if bad_input else 502

    def event(name, data):
        return f"event: {name}\ndata: {json.dumps(jsonable_encoder(data))}\n\n"

    @app.post("/run")
    async def run(inputs: dict[str, Any]):
        try:
            return answer(await program.acall(**inputs))
        except sg.StratagemError as error:
            return JSONResponse(*failure(error))

    @app.post("/steps")
    async def steps(inputs: dict[str, Any]):
        async def events():
            watched = sg.stream(program, **inputs)
            try:
                async for each in watched:
                    if isinstance(each, sg.Delta):
                        yield event("delta", each)
                    else:
                        said = getattr(each, "outputs", None) or getattr(each, "result", None)
                        yield event("step", {"role": each.role, "said": said})
                yield event("answer", answer(watched.result))
            except sg.StratagemError as error:
                yield event("error", failure(error)[0])

        return StreamingResponse(events(), media_type="text/event-stream")

    return app


if __name__ == "__main__":
    flags = argparse.ArgumentParser(description="Serve a compiled program on loopback.")
    flags.add_argument("file")
    flags.add_argument("--model", required=True)
    flags.add_argument("--base-url", help="without it, the model runs in this process")
    flags.add_argument("--calculator", action="store_true", help="if the program has that tool")
    args = flags.parse_args()
    lm = sg.connect(args.model, base_url=args.base_url) if args.base_url else sg.local(args.model)
    program = sg.load(args.file, tools=[sg.calculator] if args.calculator else [])
    uvicorn.run(make_app(program, lm), host="127.0.0.1", port=8000)
