"""Whose code has called into torch."""

import os
import sys
import sysconfig

_LIBRARIES = (
    os.path.dirname(__file__) + os.sep,
    "<frozen",
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
)


def call_stack(frame=None):
    """The places `module:function:line` of cm and of its user, innermost first."""
    frame = frame or sys._getframe(1)
    while frame is not None:
        module, code = frame.f_globals.get("__name__", ""), frame.f_code
        if is_cms(module) or not code.co_filename.startswith(_LIBRARIES):
            yield f"{module}:{code.co_qualname}:{frame.f_lineno}"
        frame = frame.f_back


def caller():
    return next(call_stack(), "autograd")


def is_cms(place):
    return place.startswith("cm.")
