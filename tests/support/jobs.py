"""Tiny jobs, and ways to look inside them."""

import hashlib
import json
import math
import warnings
from contextlib import closing
from dataclasses import replace
from unittest import mock

import numpy as np
import torch
from torch.distributed.checkpoint import FileSystemReader, load
from torch.distributed.fsdp import CPUOffloadPolicy

from maester.config.settings import IGNORED
from maester.job.folder import JobFolder
from maester.models.initialization import initial_weights
from maester.models.layers.base import parameter_specs
from maester.models.spec import ModelSpec
from maester.parallel.shards import fill, local, own_part
from maester.resolve.run import estimate_of, resolve, resolve_job
from maester.seeds import derive_seed
from maester.training import startup
from maester.training.trainer import Trainer
from tests.support.ranks import run_ranks


def layout(replicate=1, shard=1, context=1, tensor=1, expert=1, pipeline=1):
    return {
        "data_parallel_replicate_degree": replicate,
        "data_parallel_shard_degree": shard,
        "context_parallel_degree": context,
        "tensor_parallel_degree": tensor,
        "expert_parallel_degree": expert,
        "pipeline_parallel_degree": pipeline,
    }


def uneven_mask():
    """Returns a label mask with rows from empty to full, and nothing for one of two context
    ranks."""
    shares = np.array([1.0, 0.0, 0.05, 0.0, 0.9, 0.0, 0.5, 0.1])[:, None]
    mask = np.random.default_rng(0).random((8, 48)) < shares
    mask[:, 12:36] = False
    return mask


def nonzero(name, shape, part):
    """Makes random weights for `adjust`. With LoRA's B at zero, A would have no gradient."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(derive_seed(name)))[part] / 9


def ranks_of(config):
    degrees = (abs(value) for name, value in config if name.endswith("_degree"))
    return math.prod(degrees) // config.expert_parallel_degree


def spec_of(config, ranks=None):
    return resolve(config, ranks or ranks_of(config), torch.device("cpu"))


def job_of(config, ranks=None):
    return resolve_job(config, ranks or ranks_of(config), torch.device("cpu"))


def estimate_for(config, ranks=None):
    return estimate_of(spec_of(config, ranks), torch.device("cpu"))


def run_job(config):
    """Trains to the last step, and returns the lines of metrics.jsonl."""
    assert not any(run_ranks(ranks_of(config), train_on, config))
    return metrics_of(config)


def train_on(world, config):
    return startup.run_job(config, world)


def run_with_exact_muon(config):
    """Runs a job with Muon in float32. In bfloat16 it magnifies rounding to 2% in nine steps."""
    assert not any(run_ranks(ranks_of(config), _train_with_exact_muon, config))
    return metrics_of(config)


def _train_with_exact_muon(world, config):
    with mock.patch("maester.optimizers.muon.working_dtype", return_value=torch.float32):
        return train_on(world, config)


def metrics_of(config):
    return [json.loads(line) for line in JobFolder.of(config).metrics.read_text().splitlines()]


def column(metrics, name):
    return [line[name] for line in metrics]


def repeatable(metrics):
    """Returns the metrics without those that depend on the machine."""
    names = (
        "step",
        "loss",
        "grad_norm",
        "lr",
        "lr_group_1",
        "loss_scale",
        "tokens",
        "skipped_steps",
    )
    return [{name: line.get(name) for name in names} for line in metrics]


def fresh_decoder(architecture, masks_documents=False):
    """Builds a decoder on the CPU, with its initial weights."""
    model = ModelSpec(architecture, masks_documents=masks_documents).build().to_empty(device="cpu")
    specs = parameter_specs(model)
    fill(dict(model.named_parameters()), lambda x, _, part: initial_weights(0, x, specs[x], part))
    return model


def loaded_trainer(world, config):
    trainer = Trainer(resolve(config, world.size, world.device), world)
    trainer.load()
    return trainer


def whole(world, tensors):
    """Puts the named tensors together from all ranks, and checks that copies of a part are
    equal."""
    mine = {x: (t.shape, own_part(t), local(t).detach().cpu().clone()) for x, t in tensors.items()}
    result, seen = {}, {}
    for parts in world.gather(mine):
        for name, (shape, place, part) in parts.items():
            result.setdefault(name, torch.zeros(shape, dtype=part.dtype))
            seen.setdefault(name, torch.zeros(shape, dtype=torch.bool))
            is_new = not seen[name][place].any()
            assert is_new or torch.equal(result[name][place], part), f"Copies of {name} differ"
            result[name][place], seen[name][place] = part, True
    assert all(each.all() for each in seen.values())
    return result


def first_step(config, mask=None, adjust=None):
    """Returns the weights, samples, loss, gradients and gradient norm of step 1, on any layout.

    `adjust` reads other values for the parameters that are trained, as `fill` wants them.
    """
    return run_ranks(ranks_of(config), first_step_on, config, mask, adjust)[0]


def first_step_on(world, config, mask=None, adjust=None):
    trainer = loaded_trainer(world, config)
    if adjust:
        fill({name: p for name, p in trainer.parameters.items() if p.requires_grad}, adjust)
    with closing(trainer.batches()) as batches:
        batch = next(batches)
    rows = range(trainer.mesh.data_rank, config.global_batch_size, trainer.mesh.dims.dp)
    if mask is not None:
        batch = replace(
            batch, arrays=batch.arrays | {"labels": np.where(mask[rows], batch["labels"], IGNORED)}
        )
    loss = trainer.accumulate_gradients(batch).item()
    assert_settings_took_effect(trainer, config)
    names = ("input_ids", "labels", "position_ids", "document_ids", "side_ids")
    own = {x: dict(zip(rows, batch[x], strict=True)) for x in names if x in batch.arrays}
    everyone = world.gather(own)
    samples = {name: {r: x for each in everyone for r, x in each[name].items()} for name in own}
    return {
        "samples": {n: np.stack([x[r] for r in sorted(x)]) for n, x in samples.items()},
        "loss": sum(world.gather(loss)),
        "norm": trainer.gradient_norm().item(),
        "compiled": compilations(),
        "weights": whole(world, trainer.parameters),
        "gradients": whole(
            world, {k: p.grad for k, p in trainer.parameters.items() if p.grad is not None}
        ),
    }


def assert_settings_took_effect(trainer, config):
    """Checks, after a backward pass, the settings that change no result and so no comparison."""
    assert compilations()["traced"] or not config.compile
    if config.enable_cpu_offload:
        for block in trainer.model.blocks:
            policy = block._get_fsdp_state()._fsdp_param_group.offload_policy
            assert isinstance(policy, CPUOffloadPolicy)


def compilations():
    """Counts the graphs that this process has traced, given to Inductor, and captured in
    backward."""
    counts = torch._dynamo.utils.counters
    return {
        "traced": counts["stats"]["unique_graphs"],
        "inductor": sum(
            counts["inductor"][f"fxgraph_cache_{x}"] for x in ("hit", "miss", "bypass")
        ),
        "backward": counts["compiled_autograd"]["captures"],
    }


def checkpoint_tensors(folder):
    """Reads a checkpoint's tensors with DCP itself."""
    described = FileSystemReader(folder).read_metadata().state_dict_metadata
    values = {
        k: torch.empty(each.size, dtype=each.properties.dtype)
        for k, each in described.items()
        if hasattr(each, "size")
    }
    with warnings.catch_warnings(action="ignore"):
        load(values, checkpoint_id=folder, no_dist=True)
    return values


def contents(folder):
    """Returns a value that changes if anything in the folder does."""
    return {
        path: (path.stat().st_mtime_ns, path.is_file() and hashlib.md5(path.read_bytes()).digest())
        for path in [folder, *folder.rglob("*")]
    }


def exported(job):
    """Returns the step and precision of the job's export, if it has one."""
    if job.export.exists():
        stamp = json.loads((job.export / "maester.json").read_text())
        return stamp["step"], stamp["dtype"]
