"""List the benchmarks, or run one: `python benchmarks [NAME [FLAG ...]]`."""

import ast
import runpy
import sys
from pathlib import Path

SCRIPTS = {path.stem: path for path in sorted(Path(__file__).parent.glob("[a-z]*.py"))}


def summary(script):
    """The first line of its docstring, read without importing it."""
    return ast.get_docstring(ast.parse(script.read_text("utf-8"))).splitlines()[0]


def main(name=None, *flags):
    if name in (None, "-h", "--help"):
        print(__doc__, end="\n\n")
        for listed, script in SCRIPTS.items():
            print(f"{listed:17} {summary(script)}")
    elif name in SCRIPTS:
        sys.argv = [name, *flags]
        runpy.run_module(name, run_name="__main__", alter_sys=True)
    else:
        sys.exit(f"There is no benchmark {name!r}. Run `python benchmarks` to list them.")


if __name__ == "__main__":
    main(*sys.argv[1:])
