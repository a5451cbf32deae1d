"""`lru_cache` for a function that is quicker on many texts at once."""

from collections.abc import Callable, Iterable, Sequence
from threading import Lock


def remembering[Value](
    compute: Callable[[list[str]], Iterable[Value]], most: int = 4096
) -> Callable[[Sequence[str]], list[Value]]:
    kept, lock = dict[str, Value](), Lock()

    def values(texts: Sequence[str]) -> list[Value]:
        with lock:
            found = {text: kept.pop(text) for text in dict.fromkeys(texts) if text in kept}
            if lacking := [text for text in dict.fromkeys(texts) if text not in found]:
                found.update(zip(lacking, compute(lacking), strict=True))
            kept.update(found)
            while len(kept) > most:
                del kept[next(iter(kept))]
        return [found[text] for text in texts]

    return values
