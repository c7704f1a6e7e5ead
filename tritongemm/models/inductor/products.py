"""The pass over a forward or backward graph: it gives each product to us, or leaves it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, fx
from torch.fx import Node

from tritongemm.compat import inductor
from tritongemm.formulas.lowering import CannotFuseError
from tritongemm.formulas.translation import operator_name
from tritongemm.models.inductor import casts, cuts, estimates, heads, launches, nodes, notes
from tritongemm.models.inductor.cuts import Cut
from tritongemm.models.inductor.heads import Head
from tritongemm.models.inductor.launches import Launch
from tritongemm.models.inductor.nodes import value
from tritongemm.runtime import ahead, devices
from tritongemm.runtime.call import NoKernelError
from tritongemm.runtime.settings import Settings
from tritongemm.spec.problem import Problem
from tritongemm.spec.sizes import dtype_name

# The cuts that move the fewest bytes are estimated. The second may have a much cheaper formula.
CUTS_TO_ESTIMATE = 2
STALE = "backward() ran under an autocast that its forward did not, so its whole graph is left"


class Option(NamedTuple):
    """One way to run a product on our kernels."""

    launch: Launch
    problem: Problem
    saving: float  # Seconds, against leaving the same nodes as they are.


@dataclass(frozen=True)
class Pass:
    """What Inductor calls with each graph, once its own patterns have been applied."""

    settings: Settings

    def __call__(self, graph: fx.Graph) -> None:
        found = list(filter(heads.is_product, graph.nodes))
        if stale := next(filter(heads.has_autocasts_dtype, found), None):
            return notes.left(_label(stale), STALE)
        with notes.or_left("fp8 casts", strict=self.settings.strict):
            casts.fuse(graph)
        taken: set[Node] = set()  # Each of these became the second product of a pair.
        for node in found:
            if node not in taken:
                with notes.or_left(label := _label(node), strict=self.settings.strict):
                    taken.update(self._take(node, label))

    def _take(self, node: Node, label: str) -> tuple[Node, ...]:
        """Replace a product, and return the calls that went. An error leaves it as it is."""
        head = heads.find(node)
        if head is None and node.target not in heads.TORCHS:
            return ()
        if head is None:
            raise CannotFuseError("it has a factor, padded rows, or a size that depends on data")
        if reason := devices.why_unsupported(value(head.tensors["a"]).device):
            raise NoKernelError(f"{label}: no kernel for {reason}")
        if inductor.has_cpp_wrapper():
            raise NoKernelError(f"{label}: Inductor's cpp_wrapper cannot call our operator")
        if not all(map(nodes.elements, (*head.results, *head.operands.values()))):
            raise CannotFuseError("it is empty")

        plain = launches.of(cuts.bare(head))
        problem = estimates.problem_of(plain, self.settings)
        is_required = head.is_ours or self.settings.strict or self.settings.batch_invariant
        has_fixed_rows = all(map(inductor.is_fixed, head.shape[:-1]))
        lead = 1 if is_required else estimates.lead(problem, has_fixed_rows)
        ours = estimates.seconds(problem)
        options = [Option(plain, problem, (lead - 1) * ours)]
        if head.takes_an_epilogue and not inductor.keeps_every_rounding():
            options += self._fusions(head, lead * ours, max(lead - 1, 0) * ours)
        best = max(options, key=lambda x: x.saving)
        if best.saving <= 0 and not is_required:
            raise CannotFuseError(
                "no step after it is worth fusing, and cuBLAS is as fast as we are"
            )
        ahead.compile_for_first_call(best.problem, is_tuned=self.settings.tuning != "off")
        description = _description(best.launch.cut)
        if not (head.is_ours and best.launch is plain):
            launches.insert(best.launch)
        if description:
            notes.fused(label, description)
        return best.launch.cut.head.calls

    def _fusions(self, single: Head, theirs: float, lead_saving: float) -> Iterator[Option]:
        """Yield the best ways to give a product an epilogue, or to pair it with the next one.

        `theirs` is the product's time as it is now, and `lead_saving` is what our plain product
        would save.
        """
        for head in filter(None, (single, heads.paired(single))):
            nothing, count = cuts.bare(head), len(head.calls)
            for cut in cuts.promising(head)[:CUTS_TO_ESTIMATE] + [nothing] * (count > 1):
                try:
                    launch = launches.of(cut)
                    problem = estimates.problem_of(launch, self.settings)
                except (CannotFuseError, NoKernelError):
                    continue
                device = problem.device
                before = count * theirs + estimates.passes_seconds(nothing.passes, device)
                after = estimates.seconds(problem) + estimates.passes_seconds(cut.passes, device)
                # The second of a pair could have been ours by itself.
                yield Option(launch, problem, before - after - (count - 1) * lead_saving)


def _label(node: Node) -> str:
    """Name a product by its operator and its tensors, such as `mm of 8×64 and 64×32, bfloat16`."""
    tensors = [x for x in map(value, node.args) if isinstance(x, Tensor)]
    shapes = [notes.shape_text(x.shape) for x in tensors]
    name = operator_name(node.target) if node.target in heads.TORCHS else "product"
    return f"{name} of {' and '.join(shapes)}, {dtype_name(tensors[0].dtype)}"


def _description(cut: Cut) -> str:
    """Say what a cut fuses into its product, for `stats()`."""
    steps = nodes.names(cut.steps)
    parts = ["the next product of its input"] * (len(cut.head.calls) > 1) + [steps] * bool(steps)
    return ", and ".join(parts)
