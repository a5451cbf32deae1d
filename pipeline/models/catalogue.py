"""From the `model` setting to a model: ours by name, or a user's as package.module:Class."""

import inspect
import sys
from functools import reduce
from importlib import import_module
from pathlib import Path

from pipeline.errors import PipelineError, unknown
from pipeline.models.interface import Model, Shape
from pipeline.models.light import LightModel
from pipeline.models.priors import WithPriors
from pipeline.models.relation import RelationModel
from pipeline.models.updown import UpDownModel
from pipeline.settings import ModelSettings

BUILT_IN: dict[str, type[Model]] = {
    "relation": RelationModel,
    "updown": UpDownModel,
    "light": LightModel,
}


def model_class(name: str) -> type[Model]:
    """Imports the module that `name` gives, so the user must have agreed to that."""
    if name in BUILT_IN:
        return BUILT_IN[name]
    module, _, inside = name.partition(":")
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)  # last, so that it hides nothing
    try:
        found = reduce(getattr, inside.split("."), import_module(module))
    except (ImportError, AttributeError, SyntaxError) as error:
        raise PipelineError(
            f"Cannot load the model {name}: {error}. Its module must be in the current folder, "
            "on PYTHONPATH, or installed."
        ) from error
    if not (isinstance(found, type) and issubclass(found, Model)):
        raise PipelineError(f"{name} must be a subclass of pipeline.Model. See docs/models.md.")
    return found


def check_arguments(settings: ModelSettings) -> None:
    """Refuse a `model.NAME` that the constructor does not take."""
    _, _, *taken = inspect.signature(model_class(settings.model)).parameters.values()
    if any(parameter.kind == parameter.VAR_KEYWORD for parameter in taken):
        return
    for name in settings.arguments.keys() - {parameter.name for parameter in taken}:
        if not taken:
            raise PipelineError(f"The model {settings.model} takes no model.{name}. Leave it out.")
        raise unknown("setting", f"model.{name}", [f"model.{each.name}" for each in taken])


def build_model(settings: ModelSettings, shape: Shape) -> Model:
    model = model_class(settings.model)(settings, shape, **settings.arguments)
    return WithPriors(model, shape) if shape.priors and "priors" not in model.inputs else model
