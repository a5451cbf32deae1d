"""How a checkpoint of transformers wants its pixels."""

from typing import Any

from PIL import Image

from pipeline.encoders.checkpoint import Checkpoint, Config
from pipeline.encoders.defaults import DINOV2
from pipeline.encoders.interface import colour, library
from pipeline.encoders.libraries.transformers.building import check_plain, essentials
from pipeline.encoders.spec import IMAGENET_MEAN, IMAGENET_SPREAD
from pipeline.system.console import say


def preprocessing(checkpoint: Checkpoint, backbone: str, seeing: Any) -> tuple[Any, ...]:
    """The size, the filter, the mean, the spread, and whether blue comes first.

    Each processor has switches of its own, so they are measured on plain pictures.
    """
    given = checkpoint.json("preprocessor_config.json") or checkpoint.json("processor_config.json")
    check_plain(checkpoint, given := given.get("image_processor", given))
    given = {key: value for key, value in essentials(given).items() if value is not None}
    kind = _processor_class(given, backbone)
    if not given:
        say(f"'{checkpoint.name}' has no preprocessor_config.json, so the usual one is used.")
    if backbone == DINOV2:  # it borrows a processor whose own statistics are CLIP's
        given = {"image_mean": IMAGENET_MEAN, "image_std": IMAGENET_SPREAD} | given
    one_band = getattr(seeing, "num_channels", 3) == 1
    processor = kind.from_dict(given | {"do_convert_rgb": False})
    plain = [Image.new("RGB", (256, 256), name) for name in ("black", "white", "red")]
    x = processor([p.convert("L") if one_band else p for p in plain], return_tensors="pt")[
        "pixel_values"
    ]
    if x.ndim == 3:  # patches
        own, x = int(x.shape[1] ** 0.5) * seeing.patch_size, x[:, 0, :3].double()
    else:
        own, x = x.shape[2], x[:, :, x.shape[2] // 2, x.shape[3] // 2].double()
    if not (given.keys() & {"size", "crop_size"} and processor.do_resize) and backbone != DINOV2:
        own = size if isinstance(size := getattr(seeing, "image_size", None), int) else own
    bgr = not one_band and bool(x[2, 0] == x[0, 0])
    black, white, _ = x.flip(1) if bgr else x
    statistics = (-black / (white - black) + 0, 1 / (white - black))
    mean, spread = (colour([round(value, 5) for value in part.tolist()]) for part in statistics)
    return own, Image.Resampling(int(processor.resample)).name.lower(), mean, spread, bgr


def _processor_class(given: Config, backbone: str) -> Any:
    named = given.get("image_processor_type") or given.get("feature_extractor_type") or ""
    named = named.replace("FeatureExtractor", "ImageProcessor").removesuffix("Fast")
    with library("transformers") as transformers:
        if named.endswith(("ImageProcessor", "ImageProcessorPil")) and hasattr(transformers, named):
            return getattr(transformers, named)
        usual = transformers.models.auto.image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES
        kinds = usual.get(backbone.removesuffix("-vqa"), {})
        if not kinds and not given.keys() >= {"image_mean", "image_std"}:
            raise ValueError("no preprocessor_config.json says how its pictures are prepared")
        return getattr(transformers, kinds.get("torchvision", "ViTImageProcessor"))
