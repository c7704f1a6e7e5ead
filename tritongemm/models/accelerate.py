"""`accelerate()`: our kernels in a model that is already written, in place."""

from contextlib import ExitStack

from torch import nn

from tritongemm.models.replacements import quantizing, report
from tritongemm.models.replacements.survey import Survey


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
    loss: bool = True,
) -> Acceleration:
    """Put our kernels into `model`, in place, wherever they provably compute what it does.

    That is its linear layers, each with the activation after it, gated MLPs, experts, and the
    output head with its loss. The result prints as a report, and has `undo()`.

    weights: a format of `quantize`, for the linear layers and experts other than the head.
    activations: "fp8", to quantise those layers' inputs too.
    loss: in a call with labels, compute the logits only if more than the loss reads them.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"accelerate: expected a torch.nn.Module, not {type(model).__name__}")
    if not isinstance(loss, bool):
        raise TypeError(f"accelerate: loss must be True or False, not {loss!r}")
    quantizing.check(weights, activations)

    # All that is likely to fail comes before the first change.
    survey = Survey(model, loss=loss)
    quantized = quantizing.parameters(survey, weights, activations) if weights else {}
    with ExitStack() as on_failure:
        for forward in survey.forwards.values():
            forward.install()
            on_failure.callback(forward.remove)
        for (module, name), weight in quantized.items():
            on_failure.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, weight)
        on_failure.pop_all()
    described = [(module, quantizing.describe(x)) for (module, _), x in quantized.items()]
    return Acceleration(survey, list(dict.fromkeys(described)))
