"""Working ahead of a consumer, on threads, in bounded memory."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Executor, Future, ThreadPoolExecutor


def cores() -> int:
    """Those that this process may use. OMP_NUM_THREADS is no guide: launchers set it to 1."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def map_ahead[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], threads: int, ahead: int
) -> Generator[Result]:
    """Like `map`, in order, with at most `ahead` results waiting to be taken."""
    return map_ahead_on(ThreadPoolExecutor(threads), function, items, ahead)


def map_ahead_on[Item, Result](
    pool: Executor, function: Callable[[Item], Result], items: Iterable[Item], ahead: int
) -> Generator[Result]:
    """As `map_ahead`, on a pool that is shut down afterwards."""
    waiting: deque[Future[Result]] = deque()
    try:
        for item in items:
            waiting.append(pool.submit(function, item))
            if len(waiting) > ahead:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
