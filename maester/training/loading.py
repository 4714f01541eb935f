"""Filling a live model from its `Start`."""

from collections.abc import Callable
from functools import lru_cache, partial

from torch import Tensor

from maester.checkpoint.state import StoredWeights
from maester.checkpoint.store import require_valid
from maester.distributed.hosts import require_same_files
from maester.distributed.world import World
from maester.hf import speech as hf_speech
from maester.models.decoder import Decoder
from maester.models.initialization import initial_weights
from maester.models.layers.base import buffer_specs, declared
from maester.models.layers.parameters import ParameterSpec
from maester.models.spec import parameter_shapes
from maester.models.transforms.new_tokens import grown, with_twins_redrawn
from maester.objectives.load_balancing import LoadBalancing
from maester.objectives.registry import Objectives
from maester.parallel.shards import Part, fill
from maester.resolve.start import Start


def load_weights(start: Start, model: Decoder, world: World, seed: int) -> None:
    """What the start lacks is drawn from the seed: new adapters and tokens, or all."""
    _require_same_weights(start, world)
    weights, sources = dict(model.named_parameters()), declared(model)
    source = start.model.architecture if start.model else model.architecture
    before = parameter_shapes(model.architecture.changed(vocab_size=source.vocab_size))
    inputs = [name for name in weights if name.startswith(hf_speech.PREFIX)]
    redrawn = _trained_tables(model) if start.unlearnt_tokens else []
    with world.agreeing():
        stored = StoredWeights(start.checkpoint) if start.checkpoint else None
        if stored and start.state:
            # Without adapters of its own, it has the plain model's parameters.
            own = [name for name, weight in weights.items() if before.get(name) == weight.shape]
            own = [name for name in own if name not in redrawn]
            own = [x for x in weights if x not in inputs] if start.has_lora else own
            stored.load({x: weights.pop(x) for x in own + inputs * bool(start.state.speech)})
        elif inputs and start.exported_speech and start.hf_folder:
            found = hf_speech.read_input_adapter(start.hf_folder)
            fill({x: weights.pop(x) for x in inputs}, lambda name, _, part: found[name][part])
    whole = lru_cache(1)(lambda name: stored and stored.read(name, before[name]))

    def read_old(name: str, part: Part) -> Tensor:
        if start.hf_weights:
            return start.hf_weights.read(name, part)
        return whole(name)[part]  # type: ignore[index]

    def read_plain(name: str, spec: ParameterSpec, part: Part) -> Tensor:
        if spec.is_added or not (stored or start.hf_weights):
            return initial_weights(seed, name, spec, part)
        read_part: Callable[[Part], Tensor] = partial(read_old, name)
        if before[name] != spec.shape:
            read_part = partial(grown, read_part, before[name][0], seed, name, spec)
        if name in redrawn:
            return with_twins_redrawn(read_part, start.unlearnt_tokens, seed, name, spec, part)
        return read_part(part)

    def read(name: str, shape: tuple[int, ...], part: Part) -> Tensor:
        layer, key, spec = *sources[name], sources[name].spec
        if shape == spec.shape:
            return read_plain(name, spec, part)
        stacked = len(spec.shape) - 2  # Of a stack, only the rank's own matrices are needed.
        matrices = (*part[:stacked], *(slice(0, n) for n in spec.shape[stacked:]))
        changed = layer.from_plain(key, read_plain(name, spec, matrices).to(world.device))
        return changed[(*[slice(None)] * stacked, *part[stacked:])]

    with world.agreeing():
        fill(weights, read)
    load_buffers(start, model, world)


def _require_same_weights(start: Start, world: World) -> None:
    """Each rank reads its own shard, so one host's stale files would give a mixed model."""
    if start.hf_weights and start.hf_folder:
        paths = {path for places in start.hf_weights.places.values() for path, _ in places}
        paths.add(start.hf_folder / hf_speech.WEIGHTS_FILE)
        fix = "Copy the weights to that host again, or keep them on a shared file system."
        require_same_files(world, {str(each): each for each in paths}, fix)


def _trained_tables(model: Decoder) -> list[str]:
    """Names the embedding's and the lm_head's weights, if all or some of their rows are trained."""
    return [
        f"{name}.weight"
        for name, layer in model.named_children()
        if name in ("tok_embeddings", "output") and any(x.requires_grad for x in layer.parameters())
    ]


def load_frozen(start: Start, model: Decoder, world: World, seed: int = 0) -> None:
    """For a model that is only run."""
    if start.checkpoint:
        require_valid(start.checkpoint, world)
    load_weights(start, model, world, seed)
    if LoadBalancing.applies_to(model):  # In format version 1, it has the routers' biases.
        load_states(start, {"routers": LoadBalancing(model, world.device)})


def load_buffers(start: Start, model: Decoder, world: World) -> None:
    """One that a setting has added since takes its first value."""
    with world.agreeing():
        specs = buffer_specs(model)
        stored = StoredWeights(start.checkpoint) if start.checkpoint and specs else None
        for name, spec in specs.items():
            buffer = model.get_buffer(name).fill_(spec.mean)
            if stored and name in stored:
                stored.load({name: buffer})
            elif start.hf_weights and name in start.hf_weights.places:
                buffer.copy_(start.hf_weights.read(name, (slice(0, len(buffer)),)))


def load_states(start: Start, objectives: Objectives) -> None:
    saved = (start.state and start.state.model_extra) or {}
    for key in (key for key in objectives if saved.get(key) is not None):
        objectives[key].load_state(saved[key], weights_only="optimizer" not in start.parts)
