"""A program as an ASGI app. It needs the extra `serve`."""

from stratagem.runtime.core.errors import missing_extra

try:
    from stratagem.serve.routes import create_app
except ModuleNotFoundError as error:
    raise missing_extra("serve", f"Serving needs {error.name}.") from None

__all__ = ["create_app"]
