"""DSPy's own conversions of requests, responses and types, which it doesn't make public."""

import dspy
from dspy.adapters.base import Prompt
from dspy.adapters.utils import annotation_allows_none
from dspy.clients.call_result import response_from_dict, response_text, response_to_dict
from dspy.clients.execution import request_to_dict
from dspy.clients.requests import CLIENT_KEYS, build_request
from dspy.dsp.utils.settings import thread_local_overrides

__all__ = [
    "CLIENT_KEYS",
    "Prompt",
    "annotation_allows_none",
    "build_request",
    "request_to_dict",
    "response_from_dict",
    "response_text",
    "response_to_dict",
    "thread_local_overrides",
    "types_of_the_callers",
]

# The classes that a signature's text names, as found in the frames that called this.
types_of_the_callers = dspy.Signature._detect_custom_types_from_caller
