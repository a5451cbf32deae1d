"""torchvision's ResNets, and places in them. Needs no torch."""

import re
from collections.abc import Iterable

from pipeline.errors import PipelineError, unknown

Place = tuple[int, int]  # (stage, block), both from 1
STEM: Place = (0, 0)

DEPTHS = {
    "resnet18": (2, 2, 2, 2),
    "resnet34": (3, 4, 6, 3),
    "resnet50": (3, 4, 6, 3),
    "resnet101": (3, 4, 23, 3),
    "resnet152": (3, 8, 36, 3),
    "resnext50_32x4d": (3, 4, 6, 3),
    "resnext101_32x8d": (3, 4, 23, 3),
    "resnext101_64x4d": (3, 4, 23, 3),
    "wide_resnet50_2": (3, 4, 6, 3),
    "wide_resnet101_2": (3, 4, 23, 3),
}
BASIC = ("resnet18", "resnet34")  # two convolutions a block, where a bottleneck has three


def default_source(architecture: str) -> str:
    return f"timm/{architecture}.tv_in1k"


def places(architecture: str) -> list[Place]:
    """The stem and every residual block, in order."""
    if architecture not in DEPTHS:
        raise unknown("backbone", architecture, DEPTHS)
    depths = enumerate(DEPTHS[architecture], 1)
    return [STEM] + [(stage, block + 1) for stage, depth in depths for block in range(depth)]


def end_of(architecture: str, stage: int) -> Place:
    return max(place for place in places(architecture) if place[0] == stage)


def before(architecture: str, place: Place) -> Place:
    return max(other for other in places(architecture) if other < place)


def output_shape(architecture: str, stage: int, size: int) -> tuple[int, int]:
    """The side of a stage's square map, and its channels."""
    side = -(-size // 2 ** (max(stage, 1) + 1))
    expansion = 1 if architecture in BASIC else 4
    return side, 64 if stage == 0 else 32 * 2**stage * expansion


def parse_blocks(text: str, architecture: str) -> list[Place]:
    """Read `3:2,4,6`, `1,2,3:1` (a block in several stages) or `2:4+3:1,6` (several groups)."""
    known, found = places(architecture), set()
    for group in re.split(r"[+;\s]+", re.sub(r"\s*([:,])\s*", r"\1", text.strip())):
        if not re.fullmatch(r"[0-9]+(,[0-9]+)*:[0-9]+(,[0-9]+)*", group):
            raise PipelineError(
                f"Cannot read the blocks '{text}'. Write STAGES:BLOCKS, such as 3:2,4,6 or "
                "1,2,3:1, and join several groups with +."
            )
        stages, blocks = (part.split(",") for part in group.split(":"))
        found |= {(int(stage), int(block)) for stage in stages for block in blocks}
    for stage, block in sorted(found):
        if (stage, block) not in known[1:]:
            raise PipelineError(
                f"{architecture} has no block {block} in stage {stage}. Its four stages have "
                f"{', '.join(map(str, DEPTHS[architecture]))} blocks, counted from 1."
            )
    return sorted(found)


def format_blocks(blocks: Iterable[Place]) -> str:
    by_stage: dict[int, list[str]] = {}
    for stage, block in sorted(blocks):
        by_stage.setdefault(stage, []).append(str(block))
    return "+".join(f"{stage}:{','.join(inside)}" for stage, inside in by_stage.items())
