"""Choosing which of a model's weights to quantise, and rounding them. The caller puts them in."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tritongemm.compat import dispatcher, modules
from tritongemm.models.accelerate.forwards import UnprovenError
from tritongemm.models.accelerate.recipe import Recipe, skipped_by
from tritongemm.models.accelerate.survey import Survey, matrices
from tritongemm.models.viewed_weights import viewed_weights
from tritongemm.quantized.weight import QuantizedWeight, quantize
from tritongemm.weights.format import FLOAT_SCALES
from tritongemm.weights.formats import FORMATS


class Place(NamedTuple):
    """Where a model holds a weight: a module, and the parameter's name in it."""

    module: nn.Module
    name: str


class Choice(NamedTuple):
    """A weight that is to be quantised."""

    name: str
    places: list[Place]  # It has several if it is tied.
    is_transposed: bool
    group_size: int | None

    @torch.inference_mode(False)  # Or else no adapter could be trained on it.
    def apply(self, weight: Tensor, recipe: Recipe) -> nn.Parameter:
        """Round the dense weight, and return the frozen parameter that is to replace it."""
        matrix = weight.mT if self.is_transposed else weight
        try:
            result = quantize(
                matrix, recipe.format, group_size=self.group_size, activations=recipe.activations
            )
        except ValueError as error:
            raise ValueError(f"{recipe.caller}: {self.name}: {error}") from None
        return nn.Parameter(result.mT if self.is_transposed else result, requires_grad=False)


def parameters(survey: Survey, recipe: Recipe) -> dict[Place, Any]:
    """Quantise the weights that allow it, and return the new parameter for each place."""
    new: dict[Place, nn.Parameter] = {}
    for choice in choose(survey, recipe):
        module, name = choice.places[0]
        new |= dict.fromkeys(choice.places, choice.apply(getattr(module, name), recipe))
    return new


def choose(survey: Survey, recipe: Recipe, *, is_loading: bool = False) -> list[Choice]:
    """Find the weights that can be quantised, and tell the survey why the others stay dense."""
    wanted, skipped = dict(_places(survey)), skipped_by(recipe.caller, recipe.skip, survey.model)
    viewed = viewed_weights(survey.model)
    holders = defaultdict(list)
    for module in survey.names:
        for name, x in modules.parameters(module).items():
            holders[x].append(Place(module, name))

    chosen: dict[Tensor, Choice] = {}
    for place, is_transposed in wanted.items():
        with survey.or_left(place.module, "not quantised: "):
            weight = _plain(modules.parameters(place.module).get(place.name))
            name = f"{survey.names[place.module]}.{place.name}".removeprefix(".")
            if weight.is_meta and not is_loading:
                raise UnprovenError("its weight has not been loaded yet")
            if weight in skipped:
                raise UnprovenError("skip names it")
            if name in viewed:
                raise UnprovenError("the model reshapes or slices its weight")
            if any(wanted.get(x) != is_transposed for x in holders[weight]):
                raise UnprovenError("its weight is tied to one that stays dense")
            size = recipe.group_size_for(name, weight.shape[-2 if is_transposed else -1])
            chosen.setdefault(weight, Choice(name, holders[weight], is_transposed, size))
    return list(chosen.values())


def describe(weight: QuantizedWeight) -> str:
    """Say how a weight is quantised, in the words of the report."""
    has_groups = FORMATS[weight.format].group_size is not None
    groups = f" in groups of {weight.group_size}" if has_groups else ""
    activations = f", {weight.activations} activations" if weight.activations else ""
    return f"{weight.format} weights{groups}{activations}"


def _places(survey: Survey) -> Iterator[tuple[Place, bool]]:
    """Yield the weights outside heads and adapters, each with whether it is stored transposed."""
    dense = survey.heads_and_adapters()
    for module in survey.names:
        if module in dense:
            if module in survey.layers:
                survey.left.append((module, "not quantised: it belongs to a head or an adapter"))
        elif layer := survey.layers.get(module):
            yield Place(module, "weight"), layer.is_transposed
        elif module in survey.our_layers:
            yield Place(module, "weight"), False
        elif experts := survey.experts.get(module):
            yield Place(module, experts.up), experts.is_transposed
            yield Place(module, experts.down), experts.is_transposed
        elif names := [x for x in matrices(module) if not _is_quantized(module, x)]:
            stay = "stays" if len(names) == 1 else "stay"
            survey.left.append((module, f"not quantised: {' and '.join(names)} {stay} dense"))


def _is_quantized(module: nn.Module, name: str) -> bool:
    return isinstance(modules.parameters(module)[name], QuantizedWeight)


def _plain(weight: Tensor | None) -> Tensor:
    """Return the weight if it is an ordinary tensor of floats, or else raise why it is not."""
    if isinstance(weight, QuantizedWeight):
        raise UnprovenError(f"it is {weight.format} already")
    if weight is None:
        raise UnprovenError("its weight is computed from other tensors")
    if type(weight) not in dispatcher.PLAIN_TYPES or weight.layout != torch.strided:
        raise UnprovenError(f"its weight is a {type(weight).__name__} of layout {weight.layout}")
    if weight.dtype not in FLOAT_SCALES or not weight.numel():
        raise UnprovenError(f"its weight is {weight.dtype}, of shape {tuple(weight.shape)}")
    return weight
