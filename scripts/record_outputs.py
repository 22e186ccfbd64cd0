"""Run the examples of the manual's pages on real models, and write what they print into the pages.

A page's Python runs from the top to its last output, and a shell block if an output follows it.
"""

import argparse
import contextlib
import io
import os
import re
import subprocess
import sys
import tempfile
import types
from pathlib import Path

BLOCK = re.compile(
    r"```(?P<language>python|sh)\n(?P<code>(?:(?!```).*\n)*)```\n"
    r'(?:\n```text title="Output"\n(?P<output>(?:(?!```).*\n)*)```\n)?'
)


def printed_by(block, module):
    if block["language"] == "sh":
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        environment = os.environ | {"PATH": path, "COLUMNS": "100"}
        return subprocess.check_output(block["code"], shell=True, text=True, env=environment)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        exec(block["code"], vars(module))
    return output.getvalue()


def record(page):
    module = sys.modules["example"] = types.ModuleType("example")

    def with_output(block):
        if block["output"] is None:
            is_needed = 'title="Output"' in block.string[block.end() :]
            if is_needed and block["language"] == "python" and "langchain" not in block["code"]:
                printed_by(block, module)
            return block[0]
        lines = [line.rstrip() + "\n" for line in printed_by(block, module).splitlines()]
        return f"{block[0][: block.start('output') - block.start()]}{''.join(lines)}```\n"

    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        page.write_text(BLOCK.sub(with_output, page.read_text("utf-8")), "utf-8")


if __name__ == "__main__":
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("page", type=Path)
    record(flags.parse_args().page.resolve())
