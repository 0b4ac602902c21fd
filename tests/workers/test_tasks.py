import asyncio

import pytest

from strop.workers.tasks import together


async def after(seconds, result):
    await asyncio.sleep(seconds)
    if isinstance(result, BaseException):
        raise result
    return result


async def tidying_up(tidied, seconds=0.01, result=None):
    try:
        await asyncio.sleep(60)
    finally:
        tidied.append(await after(seconds, result))


def test_results_come_in_order_from_coroutines_and_futures():
    async def main():
        future = asyncio.ensure_future(after(0, "b"))
        return await together([after(0.01, "a"), future]), await together([])

    assert asyncio.run(main()) == (["a", "b"], [])


def test_the_first_failure_is_raised_itself_once_the_others_have_tidied_up():
    failure = ValueError("first")
    failure.__context__ = cause = ConnectionError()
    tidied = []

    async def main():
        with pytest.raises(ValueError) as caught:
            await together([tidying_up(tidied), tidying_up([], result=KeyError("later")), after(0, failure)])
        assert caught.value is failure and failure.__context__ is cause and tidied == [None]

    asyncio.run(main())


def test_an_enclosing_timeout_still_works_after_a_failure():
    async def main():
        async with asyncio.timeout(None) as deadline:
            with pytest.raises(ValueError):
                await together([after(0, ValueError())])
            deadline.reschedule(0)
            await asyncio.sleep(5)

    with pytest.raises(TimeoutError):
        asyncio.run(main())


def test_a_cancellation_wins_over_a_failure_to_tidy_up_and_a_second_one_is_passed_on():
    async def main():
        tidied = []
        task = asyncio.create_task(together([tidying_up([], 0, ValueError()), tidying_up(tidied, seconds=5)]))
        for _ in range(2):
            await asyncio.sleep(0.02)
            assert task.cancel()
        await asyncio.wait([task])
        assert task.cancelled() and not tidied

    asyncio.run(main())


def test_a_keyboard_interrupt_in_the_work_lets_the_caller_tidy_up():
    tidied = []

    async def main():
        try:
            await together([together([after(0, KeyboardInterrupt()), after(60, None)])])
        finally:
            tidied.append(await after(0.01, "main"))

    with pytest.raises(KeyboardInterrupt):
        asyncio.run(main())
    assert tidied == ["main"]
