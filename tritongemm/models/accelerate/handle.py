"""`accelerate()`: our kernels in a model that is already written, in place."""

import weakref
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from torch import nn

from tritongemm.models import quantized_model
from tritongemm.models.accelerate import forwards, fp8_layers, heads, quantizing, recipe, report
from tritongemm.models.accelerate.assumptions import first_broken
from tritongemm.models.accelerate.survey import Survey
from tritongemm.runtime.launching import native

_accelerated: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # Each was once given a forward.


class Acceleration:
    """What one call of `accelerate()` did. Print it to see."""

    def __init__(self, survey: Survey, quantized: list[report.Entry]) -> None:
        self._survey: Survey | None = survey
        self._quantized = quantized

    def undo(self) -> None:
        """Give the modules their own forwards back. It is an error if weights were quantised."""
        if self._quantized:
            raise RuntimeError(
                "accelerate: quantised weights cannot be restored, so nothing was undone; "
                "load the model again"
            )
        for forward in self._survey.forwards.values() if self._survey else ():
            forward.remove()
        self._survey = None

    def __repr__(self) -> str:
        return report.describe(self._survey, self._quantized) if self._survey else "Undone"


def accelerate(
    model: nn.Module,
    *,
    weights: str | None = None,
    activations: str | None = None,
    group_size: int | None = None,
    skip: str | Iterable[str] | None = None,
    precision: str | None = None,
    loss: bool = True,
) -> Acceleration:
    """Put our kernels into `model`, in place, wherever they provably compute what it does.

    That is its linear layers, each with the activation after it, gated MLPs, experts, and the
    output head with its loss. The result prints as a report, and has `undo()`.

    weights: a format of `quantize`, for the linear layers and experts other than the head.
    activations: "fp8", to quantise those layers' inputs too.
    group_size: how many of a row's values share a scale, in place of the format's usual number.
    skip: shell-style patterns for the names of modules or weights that keep all their bits.
    precision: "fp8", to train the large layers' dense weights on the fp8 tensor cores.
    loss: in a call with labels, compute the logits only if more than the loss reads them.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"accelerate: expected a torch.nn.Module, not {type(model).__name__}")
    if not isinstance(loss, bool):
        raise TypeError(f"accelerate: loss must be True or False, not {loss!r}")
    fp8_layers.check(precision, weights)
    skipped = recipe.skipped_by("accelerate", skip, model) if precision else set()
    wanted = recipe.checked(
        "accelerate",
        weights=weights,
        activations=activations,
        group_size=group_size,
        skip=None if precision else skip,
    )

    native.expect_a_model()

    # Layers in fp8 stay so, unless they are now quantised. Their parents' fusions depend on that,
    # so wherever a precision may change, all that an earlier call did is done again.
    was_fp8 = set(filter(fp8_layers.is_in_fp8, model.modules()))
    in_fp8 = set(model.modules()) if precision else set() if wanted else was_fp8
    redone = set(filter(forwards.installed, model.modules())) if precision or was_fp8 else set()
    stale = {x: x.forward for x in model.modules() if x in redone or _is_stale(x)}
    with ExitStack() as on_failure:
        on_failure.callback(_put_back, stale)
        for module in stale:  # The survey is to see these modules as if they were new.
            del vars(module)["forward"]
        survey = Survey(model, loss=loss, in_fp8=in_fp8, skipped=skipped)
        _put_back({x: old for x, old in stale.items() if x not in was_fp8})
        quantized = quantizing.parameters(survey, wanted) if wanted else {}
        for forward in survey.forwards.values():
            forward.install()
            on_failure.callback(forward.remove)
        for (module, name), weight in quantized.items():
            on_failure.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, weight)
        on_failure.pop_all()
    _accelerated.update(survey.forwards)
    quantized_model.equip(model)
    heads.set_fusing(model, loss)
    described = [(module, quantizing.describe(x)) for (module, _), x in quantized.items()]
    return Acceleration(survey, described)


def _is_stale(module: nn.Module) -> bool:
    """Whether it has lost something that an earlier call gave it, which this one should restore.

    Its forward may have been unwrapped, or a child swapped, as `resize_token_embeddings` does.
    """
    if module in _accelerated and "forward" in vars(module) and report.is_unwrapped(module):
        return True
    replacements = forwards.installed_replacements(module)
    if forwards.installed(module) and not replacements:  # `loss=False` took its only one.
        return True
    working = {x.what for x in replacements if not first_broken(module, x.assumptions)}
    return any(x.what not in working for x in replacements)


def _put_back(stale: dict[nn.Module, Any]) -> None:
    for module, forward in stale.items():
        vars(module)["forward"] = forward
