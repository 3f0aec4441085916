import itertools

import trio
from trio.testing import MockClock

from paddock_agent.control.idempotency import EncodedReply, ReplyCache, request_key
from paddock_protocol import limits


def with_cache(scenario):
    async def main():
        async with trio.open_nursery() as nursery:
            cache, numbers = ReplyCache(nursery), itertools.count()

            async def send(key, size=0):
                """The number of the request that was performed."""

                async def perform():
                    return EncodedReply(next(numbers), bytes(size), "")

                return (await cache.once(request_key(key, "token", None), perform)).status

            await scenario(send)
            nursery.cancel_scope.cancel()

    trio.run(main, clock=MockClock(autojump_threshold=0))


def test_a_reply_is_kept_for_an_hour():
    async def scenario(send):
        assert await send("first") == 0
        await trio.sleep(3599)
        assert (await send("second"), await send("first")) == (1, 0)
        await trio.sleep(2)
        assert (await send("second"), await send("first")) == (1, 2)

    with_cache(scenario)


def test_the_oldest_replies_make_room():
    async def scenario(send):
        size = limits.KEPT_REPLY_BYTES * 2 // 5
        assert [await send(key, size) for key in "abcbca"] == [0, 1, 2, 1, 2, 3]

    with_cache(scenario)
