"""The constructor that both clients share, and the means to write a method once for both."""

import functools
import os
from collections.abc import Callable, Coroutine, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeVar, overload

from paddock_agent.client.address import choose_address
from paddock_agent.client.wire import ApiCall
from paddock_protocol.lifecycle import Forked

if TYPE_CHECKING:
    import ssl

    from paddock_agent.client.asynchronous import AsyncClient
    from paddock_agent.client.synchronous import Client

P = ParamSpec("P")
R = TypeVar("R")


class ApiMethod(Generic[P, R]):
    """Turns a function that returns an `ApiCall` into a method that sends it, blocking or not."""

    def __init__(self, describe: Callable[Concatenate[Any, P], ApiCall[R]]) -> None:
        self._describe = describe

    @overload
    def __get__(self, client: "Client", owner: type) -> Callable[P, R]: ...
    @overload
    def __get__(
        self, client: "AsyncClient", owner: type
    ) -> Callable[P, Coroutine[Any, Any, R]]: ...
    def __get__(self, client: Any, owner: type) -> Any:
        @functools.wraps(self._describe)
        def method(bound: Any, /, *args: P.args, **kwargs: P.kwargs) -> Any:
            return bound._send(self._describe(bound, *args, **kwargs))

        return method.__get__(client, owner)


class BaseClient:
    """A subclass provides `_open`, and the `_send` that each `ApiMethod` calls."""

    def __init__(
        self,
        runtime_dir: str | os.PathLike[str] | None = None,
        *,
        url: str | None = None,
        command: Sequence[str | os.PathLike[str]] | None = None,
        token: str | None = None,
        environment_id: str = "local",
        timeout: float | None = 120,
        retry_seconds: float = 20,
        ssl_context: "ssl.SSLContext | None" = None,
    ) -> None:
        """Reach the daemon through `runtime_dir`, or else `url` or `command` with a `token`."""
        self._address = choose_address(
            runtime_dir, url, command, token, environment_id, ssl_context
        )
        self._retry_seconds = retry_seconds
        self._child_tokens: dict[str, str] = {}
        self._open(timeout)

    def _open(self, timeout: float | None) -> None:
        raise NotImplementedError

    def _noted(self, result: R) -> R:
        if isinstance(result, Forked):
            self._address.adopt(result)
            self._child_tokens.pop(result.environment_id, None)
        return result
