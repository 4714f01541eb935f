"""What a step asks of the card, and which collectives run beside its matmuls."""

import importlib.machinery
import sys
import types
from unittest import mock

import pytest
import torch
from torch.nn import attention

from tests.cuda import bench
from tests.cuda.driver import note, take_trace
from tests.cuda.jobs import TRACED, traced_operators
from tests.cuda.overlaps import collectives_in
from tests.support.ranks import run_alone

SHORT = {"model.n_layers": 2, "train_batch_size": 1, "global_batch_size": 8}
DOCUMENTS = SHORT | TRACED | {"document_masking": True}


def test_the_benchmark_models_llama_within_its_ceilings(capsys):
    bench.main(["--only=maester", "--recipes=llama3_8b"])
    figures = {}
    for table in capsys.readouterr().out.strip().split("\n\n"):
        names, _, cells = (line.strip("| ").split(" | ")[2:] for line in table.splitlines())
        numbers = (float(cell.replace(",", "").rstrip("%")) for cell in cells)
        figures |= zip(names, numbers, strict=True)
    # The model's own matmuls come to 738 TFLOP, and two reductions to 60 GiB.
    assert 800 < figures["Launches"] <= 3050 and 738 < figures["Matmul TFLOP"] <= 750
    assert 60 < figures["Collectives, GiB"] <= 80
    assert figures["Host waits"] == 0 and figures["Peak, GiB"] <= 72
    assert 10_200 < figures["Modelled tokens/s"] < figures["Limit"] < 13_000
    assert sum(figures[name] for name in bench.SHARES) == pytest.approx(100, abs=3)


def _two_sums():
    """One that compute awaits at once, and one that it awaits after two matmuls."""
    x, other = torch.ones(8, 8, device="cuda"), torch.cuda.Stream()
    take_trace()
    for count in (0, 2):
        x @ x
        other.wait_stream(torch.cuda.current_stream())
        note("all_reduce", other.cuda_stream)
        for _ in range(count):
            x @ x
        torch.cuda.current_stream().wait_stream(other)
        x @ x
    return [each.matmuls_beside for each in collectives_in(take_trace())]


def test_the_trace_tells_an_overlap_from_a_wait():
    assert run_alone(_two_sums) == [0, 2]


@pytest.mark.parametrize("settings", [{}, {"ac_mode": "selective"}], ids=str)
def test_experts_rows_and_gradients_travel_beside_matmuls(train, settings):
    sizes = {"model.n_layers": 3, "global_batch_size": 128, "compile": bool(settings)}
    outcome = train("qwen3_30b_a3b", sizes | settings, ranks=64)
    outcome.assert_clean(host_waits=3)
    # Of a pass's four exchanges, the first and the last have nothing to run beside.
    rows = outcome.beside("all_to_all", 85)  # A token goes to 5.3 of the 8 ranks.
    assert [count >= 2 for count in rows] == [False, True, True, False] * 6
    *earlier, _ = outcome.beside("reduce_scatter", 288)
    assert len(earlier) == 2 and min(earlier) >= 12  # A block's whole backward pass.


def test_context_ranks_keys_travel_beside_matmuls_and_a_window_takes_few(train):
    sizes = {"model.n_layers": 2, "model.sliding_window_pattern": 2, "global_batch_size": 1}
    outcome = train("gemma3_4b", sizes | {"context_parallel_degree": 4, "seq_len": 32_768}, ranks=4)
    outcome.assert_clean()
    # All keys and values are 128 MiB, and those of one window 4.
    of_all = outcome.beside("all_gather", 128) + outcome.beside("reduce_scatter", 128)
    of_a_window = outcome.beside("all_to_all", 4)
    assert len(of_all) == len(of_a_window) == 2 and min(of_all + of_a_window) > 0


@pytest.mark.parametrize(
    ("recipe", "card", "settings"),
    [
        ("gemma3_1b", 89, {"ac_mode": "selective"}),
        ("llama3_8b", 80, {"compile": False, "seq_len": 1001, "mixed_precision_param": "fp16"}),
    ],
)
def test_packed_documents_take_flash_attention(train, tmp_path, recipe, card, settings):
    outcome = train(recipe, DOCUMENTS | settings, ranks=8, card=card)
    outcome.assert_clean()
    assert {"maester::varlen_attention", "aten::_flash_attention_backward"} <= traced_operators(
        tmp_path
    )
    assert not any(kernel.is_flex for kernel in outcome.kernels)


def test_a_window_takes_flash_attention_if_that_is_the_back_end(train, tmp_path):
    settings = SHORT | TRACED | {"attention_backend": "flash", "compile": False}
    outcome = train("gemma3_1b", settings, ranks=8)
    outcome.assert_clean()
    assert "maester::varlen_attention" in traced_operators(tmp_path)
    assert not any(kernel.is_flex for kernel in outcome.kernels)


def install_a_flash_attention_4_that_is_2():
    """Registers an FA4 that leaves torch's kernels as they are, and says when it is switched on."""

    def register():
        print("FA4 is on.")
        return types.SimpleNamespace(remove=lambda: print("FA4 is off."))

    attention.register_flash_attention_impl("FA4", register_fn=register)


@pytest.mark.parametrize("backend", ["flash4", "auto"])
def test_flash_attention_4_is_taken_only_if_it_is_asked_for(train, backend):
    settings = SHORT | {"compile": False, "attention_backend": backend}
    outcome = train("llama3_8b", settings, 8, 100, install_a_flash_attention_4_that_is_2)
    outcome.assert_clean()
    last_switch = [line for line in outcome.output.splitlines() if line.startswith("FA4")][-1:]
    assert last_switch == (["FA4 is on."] if backend == "flash4" else [])


def install_a_flash_attention_3_that_fails():
    install_a_flash_attention_3_without_kernels()

    def register():
        library = torch.library.Library("aten", "IMPL")
        failure = mock.Mock(side_effect=RuntimeError("no kernel image"))
        library.impl("_scaled_dot_product_flash_attention", lambda *a, **k: failure(), "CUDA")
        return types.SimpleNamespace(remove=library._destroy)

    attention.register_flash_attention_impl("FA3", register_fn=register)


def test_flash_attention_3_is_taken_if_installed_and_gives_way_if_it_fails(train):
    settings = SHORT | {"compile": False}
    outcome = train("llama3_8b", settings, 8, setup=install_a_flash_attention_3_that_fails)
    (warning,) = (line for line in outcome.warnings if "kernel fails" in line)
    assert "no kernel image" in warning and 'take attention_backend = "flash"' in warning
    assert outcome.status == 0


def install_a_flash_attention_3_without_kernels():
    module = sys.modules["flash_attn_interface"] = types.ModuleType("flash_attn_interface")
    module.__spec__ = importlib.machinery.ModuleSpec(module.__name__, None)


@pytest.mark.parametrize(("card", "reason"), [(80, "a card such as the H100"), (90, "not load")])
def test_a_back_end_that_cannot_run_gives_a_warning(train, card, reason):
    settings = SHORT | {"compile": False, "attention_backend": "flash3"}
    outcome = train("llama3_8b", settings, 8, card, install_a_flash_attention_3_without_kernels)
    (warning,) = outcome.warnings
    assert outcome.status == 0 and reason in warning
