"""The options that choose an encoder, and how its features are kept."""

import click

from pipeline.cli.options import PATH, together

storage = click.option(
    "--storage",
    type=click.Choice(["uint8", "float16"]),
    default="uint8",
    help="How values are kept.  [default: uint8]",
)
backbone = together(
    click.option("--images", type=PATH, metavar="DIR", required=True, help="Read at any depth."),
    click.option("--backbone", help="A ResNet, ResNeXt or Wide-ResNet.  [default: resnet50]"),
    click.option(
        "--weights",
        metavar="HUB_ID|FILE|random",
        help="Safetensors weights.  [default: timm/BACKBONE.tv_in1k]",
    ),
    click.option("--stage", type=click.IntRange(1, 4), help="The last stage.  [default: 3]"),
    click.option("--size", type=click.IntRange(32, 2048), help="Side in pixels.  [default: 224]"),
    click.option(
        "--precision",
        type=click.Choice(["auto", "fp32", "bf16", "fp16", "int8"]),
        help="The backbone's arithmetic.  [default: auto]",
    ),
    click.option(
        "--decode",
        type=click.Choice(["full", "reduced"]),
        help="reduced reads large JPEGs faster, at a smaller scale.  [default: full]",
    ),
)
