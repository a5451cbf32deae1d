"""The options that choose an encoder, and how its features are kept."""

import click

from pipeline.cli.options import PATH, together

STORAGES, STORAGE_HELP = (
    click.Choice(["uint8", "float16"]),
    "How values are kept.  [default: uint8]",
)
storage = click.option("--storage", type=STORAGES, default="uint8", help=STORAGE_HELP)
backbone = together(
    click.option(
        "--images",
        type=PATH,
        metavar="DIR",
        required=True,
        help="Read at any depth, and inside Parquet files.",
    ),
    click.option(
        "--backbone",
        help="A ResNet, ResNeXt or Wide-ResNet; for extract, siglip, dinov2, blip-vqa or clip.  "
        "[default: resnet50]",
    ),
    click.option(
        "--weights",
        metavar="HUB_ID|PATH|random",
        help="Any vision model of transformers, timm or open_clip; a name may end in @REVISION.  "
        "[default: the backbone's usual ones]",
    ),
    click.option("--stage", type=click.IntRange(1, 4), help="A ResNet's last stage.  [default: 3]"),
    click.option(
        "--size",
        type=click.IntRange(32, 2048),
        help="Side in pixels.  [default: 224, or the checkpoint's own]",
    ),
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
    click.option(
        "--range",
        metavar="LOW,HIGH",
        help="Black and white in 16-bit and floating-point pictures. "
        "Also replaces the windows of DICOM files.  [default: from their values]",
    ),
)
