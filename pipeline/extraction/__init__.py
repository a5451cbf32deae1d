"""From a folder of pictures to a store's rows."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pipeline.extraction.api import extract

__all__ = ["extract"]


def __getattr__(name: str) -> Any:
    """Imported on first use, since `import` needs only the naming."""
    if name != "extract":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from pipeline.extraction.api import extract

    return extract
