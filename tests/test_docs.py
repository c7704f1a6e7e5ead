"""The Python in the README and the manual runs. With no GPU it runs on the CPU, interpreted."""

import re

import pytest

from tests.reference import DEVICE, ON_GPU, ROOT, python

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = [
    pytest.param(code, id=f"{page.stem}-{index}")
    for page in PAGES
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S))
    if "SmolLM2" not in code  # checkpoints/test_worked_example.py runs that one.
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_example(code, tmp_path, launches):
    if "init_device_mesh" in code:
        (tmp_path / "parallel.py").write_text(code.replace('"cuda"', '"cpu"'))
        on_cpu = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
        torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"
        python(
            *torchrun,
            "--nproc-per-node",
            2,
            tmp_path / "parallel.py",
            PYTHONPATH=str(ROOT),
            **on_cpu,
        )
    elif "cuda_reference" in code and not ON_GPU:
        pytest.skip("needs a CUDA GPU")
    else:
        if "backend=" in code:
            import tests.models.inductor.tools  # noqa: F401 (It names the backend, installed or not.)
        exec(code.replace('"cuda"', f'"{DEVICE}"'), {})
        assert launches or "cuda_reference" in code


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        file = page.parent / target if target else page
        assert file.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", file.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in titles]
