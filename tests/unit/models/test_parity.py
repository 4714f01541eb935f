"""The decoder and its loss against transformers, on inputs longer than the window."""

import copy
import statistics

import pytest
import torch
import torch.nn.functional as F

from maester.config.settings import LossSettings
from maester.hardware.device import device_type
from maester.kernels.loss import LinearCrossEntropy, capped
from maester.models.hf_format import architecture_from_hf
from tests.support.compare import assert_all_close, relative_error
from tests.support.jobs import fresh_decoder
from tests.support.oracle import AWKWARD, by_our_names, hf_model

DENSE = ["llama3", "gemma3", "qwen3"]

DEVICE = device_type()
LENGTH = 150
TOKENS = torch.randint(305, (2, LENGTH + 1), generator=torch.Generator().manual_seed(1)).to(DEVICE)
IDS, LABELS = TOKENS[:, :-1], TOKENS[:, 1:]
POSITIONS = torch.arange(LENGTH, device=DEVICE).expand(2, -1)


def twin(theirs, document_masking=False):
    architecture = architecture_from_hf(theirs.config.to_dict())
    ours = fresh_decoder(architecture, document_masking)
    ours.load_state_dict(by_our_names(theirs, architecture))
    return ours.to(DEVICE)


def our_results(ours, ids=IDS):
    cap = ours.architecture.logit_softcap
    loss, factor = (
        LinearCrossEntropy(LossSettings(loss_chunk_tokens=64), softcap=cap),
        torch.tensor(1 / LABELS.numel()),
    )
    ours(ids, POSITIONS, lambda h, w: loss(h, w, LABELS, factor.to(DEVICE))).backward()
    gradients = {name: p.grad for name, p in ours.named_parameters()}
    return gradients | {"logits": capped(ours(ids, POSITIONS, F.linear), cap)}


def their_results(theirs, architecture, ids=IDS):
    logits = theirs(ids).logits
    F.cross_entropy(logits.float().flatten(0, 1), LABELS.flatten()).backward()
    gradients = by_our_names(theirs, architecture, lambda parameter: parameter.grad)
    return gradients | {"logits": logits}


@pytest.mark.parametrize("family", [*DENSE, "qwen3_moe", "qwen3_moe_unnormalized", *AWKWARD])
def test_float32_logits_and_every_gradient(family):
    theirs = hf_model(family).to(DEVICE)
    ours = twin(theirs)
    assert ours.architecture.rope_scaling.factor == 8 or family in AWKWARD
    assert_all_close(our_results(ours), their_results(theirs, ours.architecture), 1e-4)


# Where there is a choice, rounding sends a few tokens elsewhere, and that drowns all other errors.
@pytest.mark.parametrize("family", [*DENSE, "qwen3_moe_all_active"])
def test_bfloat16_is_as_near_to_float32_as_transformers_own(family):
    for name, ratio in rounding_ratios(family).items():
        assert ratio < 1.5, name


@pytest.mark.slow
def test_a_delta_net_in_bfloat16_is_as_near_on_average():
    """Its norm magnifies the rounding of a few small results, so one batch's ratios scatter."""
    batches = [rounding_ratios("qwen3_5", (IDS + 37 * n) % 305) for n in range(8)]
    for name in batches[0]:
        assert statistics.geometric_mean(each[name] for each in batches) < 1.5, name


def rounding_ratios(family, ids=IDS):
    """Returns each result's error in bfloat16, as a multiple of that of transformers."""
    theirs = hf_model(family).to(DEVICE)
    ours, narrow = twin(theirs).bfloat16(), copy.deepcopy(theirs)
    for parameter in narrow.parameters():  # Its RoPE frequencies stay float32, as when loaded.
        parameter.data = parameter.data.bfloat16()
    exact = their_results(theirs, ours.architecture, ids)
    rounded = their_results(narrow, ours.architecture, ids)
    return {
        name: relative_error(found, exact[name]) / relative_error(rounded[name], exact[name])
        for name, found in our_results(ours, ids).items()
    }


@pytest.mark.parametrize(
    "family", [*DENSE, "deepseek_v3", "gemma4", "gpt_oss", "qwen3_5", "qwen3_next"]
)
def test_packed_documents_get_the_logits_of_separate_ones(family):
    theirs = hf_model(family).to(DEVICE)
    rows = [[40, 1, 109], [150]]
    positions = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in rows])
    ours = twin(theirs, document_masking=True)
    packed = capped(ours(IDS, positions.to(DEVICE), F.linear), ours.architecture.logit_softcap)
    for ids, logits, lengths in zip(IDS, packed, rows, strict=True):
        for document, found in zip(ids.split(lengths), logits.split(lengths), strict=True):
            assert relative_error(found, theirs(document[None]).logits[0]) < 1e-4


@pytest.mark.parametrize("family", ["llama3", "gemma3"])
def test_an_input_adapters_vectors_stand_in_for_the_negative_ids(family):
    theirs = hf_model(family).to(DEVICE)
    ours, vectors = twin(theirs), torch.randn(2, LENGTH, 48, device=DEVICE, requires_grad=True)
    ours.input_adapter, is_given = torch.nn.Identity(), IDS % 3 == 0
    ids = torch.where(is_given, -1 - torch.arange(LENGTH, device=DEVICE), IDS)
    found = ours(ids, POSITIONS, F.linear, features=vectors)
    mixed = torch.where(is_given[..., None], vectors, theirs.get_input_embeddings()(IDS))
    expected = theirs(inputs_embeds=mixed).logits
    gradients = (torch.autograd.grad(x.sin().sum(), vectors)[0] for x in (found, expected))
    assert relative_error(found, expected) < 1e-4 and relative_error(*gradients) < 1e-4
