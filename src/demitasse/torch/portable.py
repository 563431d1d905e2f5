"""Makes a function of tensors a single step for `torch.fx` and `torch.jit.script`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from demitasse.errors import Error
from demitasse.torch.proxies import node_for
from demitasse.torch.scripting import make_scriptable

F = TypeVar("F", bound=Callable[..., Any])


def portable(body: F) -> F:
    """The function must raise an `Error` for a proxy before it makes any use of one."""

    @functools.wraps(body)
    def function(*args: Any, **kwargs: Any) -> Any:
        try:
            return body(*args, **kwargs)
        except Error:
            if (node := node_for(function, args, kwargs)) is None:
                raise
            return node

    function.__module__ = body.__module__.partition("._")[0]
    # Compilers key their caches by code.
    function.__code__ = function.__code__.replace(co_name=body.__name__)  # type: ignore[attr-defined]
    make_scriptable(function, body.__annotations__)
    return cast(F, function)
