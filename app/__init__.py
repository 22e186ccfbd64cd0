"""Agent patterns as DSPy modules, and a compiler that tunes them on a small labelled set."""

import lazy_loader

# `__init__.pyi` lists the public names. Each is imported at its first use, so that a loaded
# program pays only for what it needs.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
