"""Writing a model's quantised weights in a layout that other libraries read, value for value."""

from collections.abc import Sequence

from tritongemm.weights.writers import bitsandbytes, compressed_tensors, floats
from tritongemm.weights.writers.entry import Entry, NotHeldError, Role, Written


def write(entries: Sequence[Entry], dense: list[str]) -> Written:
    """Choose the one layout that a checkpoint has. `dense` names the layers that are not quantised.

    Raises NotHeldError if none can hold every weight exactly.
    """
    formats = {x.format for x in entries}
    first_in_role = {x.role: x for x in reversed(entries)}
    if stack := first_in_role.get(Role.WHOLE_STACK):
        if formats != {"mxfp4"} or len(first_in_role) > 1:
            raise NotHeldError(
                f"{stack.name}: other libraries read such experts only as mxfp4, and with no "
                'other layer quantised, as after weights="mxfp4" with those layers in skip'
            )
        return floats.write_mxfp4(entries, dense)
    if "nf4" in formats:
        if other := next((x for x in entries if x.format != "nf4"), None):
            raise NotHeldError(f"{other.name}: no layout holds {other.format} together with nf4")
        return bitsandbytes.write(entries, dense)
    if layer := first_in_role.get(Role.OTHER_LAYER):
        raise NotHeldError(
            f"{layer.name}: its layer is not a torch.nn.Linear, and other libraries read such a "
            f"layer only as nf4, not as {layer.format}"
        )
    try:
        return compressed_tensors.write(entries, dense)
    except NotHeldError:
        if formats != {"nvfp4"}:
            raise
    return floats.write_modelopt(entries, dense)  # It holds any nvfp4 weight, but no other format.
