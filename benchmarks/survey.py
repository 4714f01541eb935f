"""Trains a tiny copy of each decoder-only text model of the installed transformers on two ranks.

A model passes if, against its own module in transformers with each document alone:

- an export without training has the source's tensor names and bits,
- the first step's loss and every gradient agree within 1e-4, on packed documents under FSDP2 with
  activation checkpointing,
- a resumed job gets the very weights of an unbroken one, and
- the export of the trained weights gives the logits that the job does.

It is refused if Maester says so before it trains. Anything else is wrong, and fails the survey.
"""

import argparse
import json
import random
import shutil
import sys
import tempfile
import traceback
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor

from benchmarks.measuring import on_ranks
from benchmarks.model_types import decoder_only_types, tiny_model
from maester.checkpoint.store import write_checkpoint
from maester.checkpoint.tensors import parts_of
from maester.config import Config
from maester.config.settings import IGNORED
from maester.data.dataset import Batch
from maester.distributed.world import World
from maester.errors import UserError, first_line
from maester.hf.export import export_checkpoint
from maester.hf.source import keep_source
from maester.kernels.loss import capped
from maester.models.backend.decoder import BackendDecoder
from maester.parallel.fsdp import free_gathered_weights
from maester.resolve.run import resolve_on_all_ranks
from maester.training.trainer import Trainer

TOLERANCE = 1e-4
TARGET = 0.8
_WORDS = [f"w{n}" for n in range(80)]
_GROUPS = [
    {
        "opt_class": "maester.optimizers.Muon",
        "opt_cfg": {"lr": 0.002},
        "min_dim": 2,
        "exclude_names": ["tok_embeddings", "output"],
    },
    {"opt_class": "torch.optim.AdamW", "opt_cfg": {"lr": 0.002}},
]


class Outcome(NamedTuple):
    model_type: str
    verdict: str
    """This is "passes", "refused" or "wrong"."""
    detail: str
    gradient_error: float = 0.0


def write_inputs(folder: Path) -> None:
    """Writes short documents, and a tokenizer that fits every tiny vocabulary."""
    vocabulary = {word: n for n, word in enumerate(["<unk>", "<eos>", *_WORDS])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>")
    wrapped.save_pretrained(folder / "tokenizer")
    chance = random.Random(0)
    texts = (" ".join(chance.choices(_WORDS, k=chance.randint(6, 18))) for _ in range(200))
    (folder / "text.jsonl").write_text("".join(json.dumps({"text": x}) + "\n" for x in texts))


def job_config(folder: Path, name: str, **settings: Any) -> Config:
    """Returns a job of two short steps, from the weights in the folder of that name."""
    defaults = {
        "job_name": name,
        "dump_dir": folder / "jobs",
        "model_name": "transformers",
        "forced_load_path": folder / name,
        "tokenizer_name": folder / "tokenizer",
        "dataset": {"data_dirs": [folder / "text.jsonl"], "num_data_workers": 0},
        "document_masking": True,
        "seq_len": 24,
        "train_batch_size": 2,
        "global_batch_size": 4,
        "train_num_steps": 2,
        "scheduler": "constant",
        "optimizer_groups": _GROUPS,
        "mixed_precision_param": "float32",
        "compile": False,
        "ac_mode": "full",
        "fsdp_reshard_after_forward": "default",
    }
    return Config(**{k: v for k, v in (defaults | settings).items() if v is not None})


def survey(world: World, folder: Path, model_types: Sequence[str]) -> list[Outcome]:
    """Checks those types in turn. Rank 0 prints each outcome, and returns them all."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    world.from_rank0(lambda: write_inputs(folder))
    outcomes = []
    for model_type in model_types:
        outcomes.append(outcome := check(world, folder, model_type))
        if world.rank == 0:
            print(f"{model_type:22} {outcome.verdict:8} {outcome.detail}", flush=True)
    return outcomes


def check(world: World, folder: Path, model_type: str, **settings: Any) -> Outcome:
    """Checks one type. All ranks call this together, and rank 0 gets the outcome."""
    source = folder / model_type
    try:
        world.from_rank0(lambda: tiny_model(model_type)[1].save_pretrained(source))
        trainer = _trainer(world, config := job_config(folder, model_type, **settings))
    except UserError as error:
        return Outcome(model_type, "refused", str(error).rpartition("config.json: ")[2])
    try:
        problems, gradient_error = _train(trainer, config, source)
    except Exception as error:
        traceback.print_exc()
        return Outcome(model_type, "wrong", f"{type(error).__name__}: {first_line(error)}")
    finally:
        world.barrier()
        if world.rank == 0:
            shutil.rmtree(source)
            shutil.rmtree(trainer.spec.job.root, ignore_errors=True)
    if problems:
        return Outcome(model_type, "wrong", "; ".join(problems), gradient_error)
    assert isinstance(trainer.model, BackendDecoder)
    form = trainer.model.form
    detail = f"{form.attention} attention, {'packed' if form.packs else 'padded'} documents"
    return Outcome(model_type, "passes", f"{detail}, {gradient_error:.0e}", gradient_error)


def _trainer(world: World, config: Config) -> Trainer:
    trainer = Trainer(resolve_on_all_ranks(config, world).current, world)
    trainer.load()
    return trainer


def _train(trainer: Trainer, config: Config, source: Path) -> tuple[list[str], float]:
    """Returns what has gone wrong, and the largest error of a gradient."""
    world, job, weights = trainer.world, trainer.spec.job, trainer.spec.start.hf_weights
    assert weights
    world.from_rank0(lambda: keep_source(job.source, None, weights.remainder))
    untrained = _save(trainer)
    with closing(trainer.batches()) as batches:
        first, second = next(batches), next(batches)
    step = trainer.compute_gradients(first)
    gradients, loss = module_gradients(trainer), sum(world.gather(step.own_loss.item()))
    batches_of_ranks = world.gather(first)
    trainer.update(step)
    trained = _save(trainer)
    ids = torch.from_numpy(first["input_ids"][:1]).long()
    logits = logits_of_job(trainer, ids)
    trainer.train_step(second)

    resumed = _trainer(world, config)
    with closing(resumed.batches()) as batches:
        resumed.train_step(next(batches))
    pairs = zip(trainer.parameters.values(), resumed.parameters.values(), strict=True)
    is_same = all(world.gather(all(x.to_local().equal(y.to_local()) for x, y in pairs)))
    if world.rank > 0:
        return [], 0.0

    expected_loss, expected = reference_gradients(load(source), batches_of_ranks)
    errors = gradient_errors(gradients, expected)
    worst = max(errors, key=lambda name: errors[name])
    export_checkpoint(untrained, job.root / "untrained", "float32")
    export_checkpoint(trained, job.root / "trained", "float32")
    with torch.no_grad():
        exported = load(job.root / "trained")(input_ids=ids, use_cache=False).logits
    checks = {
        "the loss differs": abs(loss / expected_loss - 1) < TOLERANCE,
        f"the gradient of {worst} is off by {errors[worst]:.0e}": errors[worst] < TOLERANCE,
        "the resumed job differs": is_same and resumed.spec.start.resumes,
        "the export has other names or bits": has_same_tensors(source, job.root / "untrained"),
        "the export's logits differ": (exported - logits).norm() < TOLERANCE * logits.norm(),
    }
    return [problem for problem, is_right in checks.items() if not is_right], errors[worst]


def _save(trainer: Trainer) -> Path:
    trainer.guard.catch_up(print)
    job, (state, tensors) = trainer.spec.job, trainer.snapshot()
    folder, source = job.checkpoint(trainer.step), job.source if trainer.world.rank == 0 else None
    folder.parent.mkdir(parents=True, exist_ok=True)
    tokenizer = trainer.spec.data.tokenizer
    write_checkpoint(folder, trainer.world, state, tokenizer, parts_of(tensors), source=source)
    return folder


def load(folder: Path) -> Any:
    """Loads a model as its users do, with its plain attention and experts and without dropout."""
    module, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not report["missing_keys"], f"{folder} lacks {report['missing_keys']}"
    return module


def module_gradients(trainer: Trainer) -> dict[str, Tensor]:
    """Gathers the job's gradients, in the names and shapes that transformers' module has."""
    model = trainer.model
    assert isinstance(model, BackendDecoder)
    gradients = {}
    for name, own in model.own_names().items():
        if own in trainer.parameters and (gradient := trainer.parameters[own].grad) is not None:
            whole = gradient.full_tensor() if hasattr(gradient, "full_tensor") else gradient
            gradients[name] = model.held[name].arrangement.as_in_module(whole.clone())
    return gradients


def reference_gradients(module: Any, batches: Sequence[Batch]) -> tuple[float, dict[str, Tensor]]:
    """Returns the mean loss and its gradients, with each document in a pass of its own."""
    ids, labels, positions = (
        torch.from_numpy(np.concatenate([batch[name] for batch in batches])).long().flatten()
        for name in ("input_ids", "labels", "position_ids")
    )
    documents = ids.tensor_split((positions == 0).nonzero()[1:, 0])
    logits = torch.cat([module(input_ids=x[None], use_cache=False).logits[0] for x in documents])
    loss = F.cross_entropy(logits, labels, ignore_index=IGNORED)
    loss.backward()
    return loss.item(), {
        name: x.grad for name, x in module.named_parameters() if x.grad is not None
    }


def gradient_errors(found: dict[str, Tensor], expected: dict[str, Tensor]) -> dict[str, float]:
    """Returns each gradient's relative error.

    One that is zero but for rounding, as that of the keys' bias is, has no size to compare with. So
    no norm counts as less than a thousandth of the largest.
    """
    floor = 1e-3 * max(each.norm() for each in expected.values())
    errors = {
        name: ((found.get(name, 0) - each).norm() / each.norm().clamp(min=floor)).item()
        for name, each in expected.items()
    }
    return {name: float("inf") if np.isnan(error) else error for name, error in errors.items()}


@torch.no_grad()
def logits_of_job(trainer: Trainer, ids: Tensor) -> Tensor:
    model = trainer.model
    logits = model(ids, torch.arange(ids.size(1)).expand_as(ids), F.linear)
    free_gathered_weights(model)
    return capped(logits, model.architecture.logit_softcap)


def has_same_tensors(first: Path, second: Path) -> bool:
    ours, theirs = (load_file(each / "model.safetensors") for each in (first, second))
    return ours.keys() == theirs.keys() and all(
        each.dtype == theirs[key].dtype and each.equal(theirs[key]) for key, each in ours.items()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("types", nargs="*", help="the model types, if not all")
    model_types = parser.parse_args().types or decoder_only_types()
    with tempfile.TemporaryDirectory() as folder:
        outcomes = on_ranks(2, survey, Path(folder), model_types)
    passing, refused, wrong = (
        [each for each in outcomes if each.verdict == verdict]
        for verdict in ("passes", "refused", "wrong")
    )
    share = len(passing) / len(outcomes)
    print(
        f"transformers {transformers.__version__}: {len(passing)} of {len(outcomes)} pass "
        f"({share:.0%}), {len(refused)} are refused, and {len(wrong)} are wrong. The largest error "
        f"of a passing gradient is {max((x.gradient_error for x in passing), default=0):.0e}."
    )
    sys.exit(bool(wrong) or share < TARGET)


if __name__ == "__main__":
    main()
