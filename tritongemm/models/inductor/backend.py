"""The function that `torch.compile` finds through the package's entry point."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, fx

from tritongemm.compat import inductor
from tritongemm.models.inductor import losses, products, returned_logits
from tritongemm.runtime import devices, settings


def backend(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    name: str | None = None,  # From torch 2.16 on, for its own logs.
) -> Any:
    """Compile a graph of Dynamo's. `mode` and `options` are Inductor's."""
    returned = losses.fuse(module)
    tensors = [x for x in inputs if isinstance(x, Tensor)]
    # Inductor would copy unaligned operands to pad them, and hide from us what follows a product.
    is_ours = any(not devices.why_unsupported(x.device) for x in tensors)
    defaults = {"shape_padding": False} if is_ours else {}
    current = settings.current  # A backward graph is compiled later, but with the same options.
    with returned_logits.left_out(module, returned):
        compiled = inductor.compile(
            module,
            inputs,
            mode=mode,
            options=defaults | (options or {}),
            graph_pass=products.Pass(current),
            pass_key=repr(current._replace(tuning="")),
            our_function=losses.head_with_loss,
        )
    return returned_logits.put_back(compiled, returned)


backend.reset = inductor.reset  # type: ignore[attr-defined]
