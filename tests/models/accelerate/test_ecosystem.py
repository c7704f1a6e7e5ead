"""An accelerated model with PEFT, checkpointing, `Trainer`, `generate()`, compilers and ranks."""

import pytest
import torch

from tests.models.accelerate.tools import assert_same, tiny, tokens, train_step, twins
from tests.reference import ON_GPU, python, randn


def has_fused_activation(module):
    products = [x for x in module.graph.nodes if x.target is torch.ops.tritongemm.product.default]
    return any('"activation"' in node.args[-1] for node in products)


@pytest.mark.parametrize("is_first", [True, False], ids=["before", "after"])
def test_lora(is_first, fused_losses, launches):
    peft = pytest.importorskip("peft")

    def with_lora(model):
        torch.manual_seed(2)
        targets = ["v_proj", "gate_proj"]
        config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
        return peft.get_peft_model(model, config)

    if is_first:
        original, model, _ = twins(with_lora(tiny("llama")))
    else:
        original, model = map(with_lora, twins(tiny("llama"))[:2])
    x = tokens()
    assert_same(train_step(model, x), train_step(original, x))
    assert fused_losses and launches
    with torch.no_grad():
        expected = original(x).logits
        assert_same(model(x).logits, expected)
        assert_same(model.merge_and_unload()(x).logits, expected)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_gradient_checkpointing(use_reentrant):
    original, model, _ = twins(tiny("llama").train())
    model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    x = tokens()
    assert_same(train_step(model, x), train_step(original, x))


def test_trainer_accumulates_over_batches_of_unequal_length(tmp_path, fused_losses):
    pytest.importorskip("accelerate")
    transformers = pytest.importorskip("transformers")
    original, model, _ = twins(tiny("llama"))
    x = tokens(2, 6).cpu()
    labels = x.clone()
    labels[0, :4] = -100
    data = [{"input_ids": row, "labels": y} for row, y in zip(x, labels, strict=True)]

    def train(model):
        arguments = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=2,
            max_steps=1,
            optim="sgd",
            learning_rate=0.5,
            save_strategy="no",
            report_to=[],
            use_cpu=not ON_GPU,
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=data)
        loss = trainer.train().training_loss
        return loss, model.state_dict(), trainer.predict(data[:1]).predictions

    assert_same(train(model), train(original))
    assert [call["reduction"] for call in fused_losses[:2]] == ["sum", "sum"]


@pytest.mark.parametrize("family", ["llama", pytest.param("mixtral", marks=pytest.mark.gpu)])
def test_generate(family, launches):
    original, model, _ = twins(tiny(family).eval())
    x = tokens(1, 3)
    settings = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    ours, theirs = model.generate(x, **settings), original.generate(x, **settings)
    assert_same((ours.sequences, ours.logits), (theirs.sequences, theirs.logits))
    assert launches


@pytest.mark.parametrize(
    ("family", "backend"),
    [
        ("llama", "aot_eager"),
        ("phi", "eager"),
        ("mixtral", "eager"),
        pytest.param("llama", "inductor", marks=pytest.mark.gpu),
    ],
)
def test_compile(family, backend, launches):
    original, model, _ = twins(tiny(family).eval())
    graphs = []

    def compiler(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    torch.compiler.reset()
    compiled, x = torch.compile(model, backend=compiler, fullgraph=True), tokens()
    output = compiled(x, labels=x)
    output.loss.backward()
    expected = train_step(original, x)
    grads = {name: x.grad for name, x in model.named_parameters()}
    assert_same((output.loss, output.logits, grads), expected)
    assert any(map(has_fused_activation, graphs)) == (family != "mixtral")
    assert launches


def test_like_layers_share_one_graph_unless_one_differs():
    original, model, _ = twins(tiny("llama", num_hidden_layers=3))
    graphs, x = [], randn(2, 16)

    def compiler(graph, _):
        graphs.append(graph)
        return graph

    for module in model, original:
        module.model.layers[2].mlp.act_fn = torch.nn.Tanh()
    torch.compiler.reset()
    for ours, theirs in zip(model.model.layers, original.model.layers, strict=True):
        ours.mlp.compile(backend=compiler, fullgraph=True)
        assert_same(ours.mlp(x), theirs.mlp(x))
    assert list(map(has_fused_activation, graphs)) == [True, False]


def test_compile_with_a_hook():
    original, model, _ = twins(torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU()))
    for module in model, original:
        module[0].register_forward_hook(lambda _, __, y: y - 1)
    torch.compiler.reset()
    x = randn(4, 8)
    assert_same(torch.compile(model, backend="eager", fullgraph=True)(x), original(x))


def test_a_compiled_loss_function_alone():
    original, model, _ = twins(tiny("llama"))
    torch.compiler.reset()
    model.loss_function = torch.compile(model.loss_function, backend="aot_eager")
    x = tokens()
    assert_same(train_step(model, x), train_step(original, x))


def test_export():
    original, model, _ = twins(tiny("llama", use_cache=False).eval())
    x = tokens()
    program = torch.export.export(model, (x,))
    assert has_fused_activation(program)
    assert_same(program.module()(x).logits, original(x).logits)


def test_two_ranks(tmp_path):
    pytest.importorskip("transformers")
    on_cpu = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    on_cpu["TRITONGEMM_PRECISION"] = "ieee"
    done = python("-m", "tests.models.accelerate.two_ranks", tmp_path / "rendezvous", **on_cpu)
    assert done.stdout.count("passed") == 2 * 7
