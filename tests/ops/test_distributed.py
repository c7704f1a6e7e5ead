"""DTensor, tensor parallelism and FSDP2."""

from tests.reference import python


def test_two_ranks_match_one_process(tmp_path):
    on_cpu = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    done = python("-m", "tests.ops.two_ranks", tmp_path / "rendezvous", **on_cpu)
    checks = "tensor_parallel overridden fully_sharded placements fused scaled written"
    checks += " log_probs compiled experts"
    for check in checks.split():
        assert done.stdout.count(check) == 2
