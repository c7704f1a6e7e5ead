"""Going through a model for what can be replaced. Nothing here changes it."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from torch import nn
from torch.nn.parameter import is_lazy

from tritongemm.dispatch.description import FP8_PRECISION
from tritongemm.models.accelerate import (
    assumptions,
    experts,
    forwards,
    fp8_layers,
    heads,
    layers,
    mlps,
    samples,
)
from tritongemm.models.accelerate.assumptions import Assumption
from tritongemm.models.accelerate.forwards import (
    ACCELERATED_ALREADY,
    Forward,
    Replacement,
    UnprovenError,
)

# These modules' weights are matrices, but not those of a linear layer.
NOT_PRODUCTS = (
    *(nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm, nn.ParameterList),
    *(nn.Conv1d, nn.ConvTranspose1d),
)


def matrices(module: nn.Module) -> list[str]:
    """Name a module's own parameters that may be the weights of products, or stacks of them."""
    if isinstance(module, NOT_PRODUCTS):
        return []
    shapes = {name: x.shape for name, x in module.named_parameters(recurse=False) if not is_lazy(x)}
    return [name for name, x in shapes.items() if len(x) == 2 or (len(x) == 3 and 1 not in x)]


class Survey:
    """The forwards that a model's modules can be given, and why the other modules are left."""

    def __init__(
        self,
        model: nn.Module,
        *,
        loss: bool,
        in_fp8: Collection[nn.Module] = (),
        skipped: Collection[nn.Parameter] = (),
    ) -> None:
        """Go through the model. Layers in `in_fp8` take fp8 if they gain and are not `skipped`."""
        self.model = model
        self.names = {module: name for name, module in model.named_modules()}
        self.layers: dict[nn.Module, layers.Layer] = {}
        self.our_layers: set[nn.Module] = set()
        self.experts: dict[nn.Module, experts.Experts] = {}
        self.forwards: dict[nn.Module, Forward] = {}
        self.left: list[tuple[nn.Module, str]] = []  # Each module that is left, with the reason.

        # torch's attention reads the weight of the layer inside it, and never calls that.
        uncalled = {x.out_proj for x in self.names if isinstance(x, nn.MultiheadAttention)}
        with samples.isolated():
            for module in self.names:
                if module not in uncalled and not isinstance(module, NOT_PRODUCTS):
                    with self.or_left(module):
                        self._recognise(module)
            self.heads = heads.find(model, self.layers)
            sensitive = self.heads_and_adapters() | fp8_layers.routers(model)
            for module in self.names:
                is_fp8 = module in in_fp8 and self._suits_fp8(module, sensitive, skipped)
                with self.or_left(module):
                    self._add_products(module, FP8_PRECISION if is_fp8 else None)
            for module in filter(self._holds_layers, self.names):
                with self.or_left(module, "its layers are not fused: "):
                    self._add_fusions(module)
        for head in filter(self.heads.__contains__, self.names):
            with self.or_left(head, "its loss is not fused: "):
                self._add_loss(head, loss)

    @contextmanager
    def or_left(self, module: nn.Module, prefix: str = "") -> Iterator[None]:
        """Turn an `UnprovenError` in the block into a reason for leaving the module."""
        try:
            yield
        except UnprovenError as error:
            why = str(error)
            self.left.append((module, why if why == ACCELERATED_ALREADY else prefix + why))

    def heads_and_adapters(self) -> set[nn.Module]:
        """Return the modules that are never rounded to fewer bits, with all that is inside them."""
        roots = [*self.heads, *heads.of_other_tasks(self.model)]
        for module in self.names:
            names = getattr(type(module), "adapter_layer_names", ())
            roots += [x for name, x in module.named_children() if name in names]
        return {x for root in roots for x in root.modules()}

    def _add(self, module: nn.Module, *replacements: Replacement) -> None:
        """Put replacements in front of any that the module has been given so far."""
        if forwards.installed(module):
            raise UnprovenError(ACCELERATED_ALREADY)
        forwards.require_usual_call(module)
        earlier = self.forwards[module].replacements if module in self.forwards else []
        self.forwards[module] = Forward(module, [*replacements, *earlier])

    def _recognise(self, module: nn.Module) -> None:
        forwards.require_usual_call(module)
        if layers.is_ours(module):
            self.our_layers.add(module)
        elif any(map(is_lazy, module.parameters(recurse=False))):
            raise UnprovenError("it has not been initialised yet")
        elif layer := layers.recognise(module):
            self.layers[module] = layer
        elif mixture := experts.recognise(module):
            self.experts[module] = mixture
        elif matrices(module):
            raise UnprovenError("it is not a linear layer")

    def _suits_fp8(
        self, module: nn.Module, sensitive: set[nn.Module], skipped: Collection[nn.Parameter]
    ) -> bool:
        """Say whether a module should take fp8, and if it has products but should not, note why."""
        layer = (
            layers.described_by(module) if module in self.our_layers else self.layers.get(module)
        )
        with self.or_left(module, "not in fp8: "):
            if module in self.experts:
                raise UnprovenError("experts keep their precision")
            if layer and module in sensitive:
                raise UnprovenError("it belongs to a head, a router or an adapter")
            if layer:
                fp8_layers.require_gain(module, layer, skipped)
                return True
        return False

    def _add_products(self, module: nn.Module, precision: str | None) -> None:
        if module in self.layers:
            layer = self.layers[module] = self.layers[module]._replace(precision=precision)
            self._add(module, *layers.replacements(module, layer))
        elif module in self.experts:
            self._add(module, experts.replacement(module))
        elif module in self.our_layers:
            if not precision:
                raise UnprovenError("it runs our kernels already")
            layer = layers.described_by(module)._replace(precision=precision)
            self._add(module, layers.of_our_own(layer))

    def _holds_layers(self, module: nn.Module) -> bool:
        """Whether it has a forward, and layers other than the head, as children or in a list."""
        lists = [x for x in module.children() if isinstance(x, nn.ModuleList)]
        inside = {x for parent in (module, *lists) for x in parent.children()} - self.heads
        return any(x in self.layers for x in inside) and type(module).forward != nn.Module.forward

    def _add_fusions(self, module: nn.Module) -> None:
        fused = mlps.replacements(module, self.layers, self._skippable)
        if not fused:
            raise UnprovenError("none leads only to one of our activations")
        self._add(module, *fused)

    def _add_loss(self, head: nn.Module, loss: bool) -> None:
        if not loss:
            self._drop_earlier_losses()
            raise UnprovenError("loss=False")
        if head not in self.layers:
            raise UnprovenError("it is not just a linear layer")
        owner, path = heads.owner(self.model, tuple(self.names[head].split(".")))
        self._add(owner, heads.replacement(owner, path))

    def _drop_earlier_losses(self) -> None:
        """Remove earlier calls' fused losses, since our errors advise calling with `loss=False`."""
        for module in self.names:
            earlier = forwards.installed_replacements(module)
            kept = [x for x in earlier if not x.what.endswith(heads.WITH_LOSS)]
            if len(kept) < len(earlier):
                self.forwards[module] = Forward(module, kept)

    def _skippable(self, module: nn.Module) -> Assumption:
        """Assume that calling the module runs only its forward, as it is once accelerated."""
        new = self.forwards.get(module)
        ours = new.function if new else forwards.installed(module)
        return assumptions.only_runs(type(module).forward, ours)
