"""Fills a model that has memory but no values, from a checkpoint, a Hugging Face model or the seed.

A resume loads what `Trainer.snapshot` saved. `Trainer.load` does it, from the newest valid
checkpoint, which `RunSpec.start` names. A `Start` says where a job's weights come from.

- The weights, and each parameter's optimizer state, such as its moments. These are DCP tensors, of
  which each rank reads its own shard, so the mesh may differ from the one that saved them.
  `load_weights_and_optimizers` in `checkpoint/state.py` reads them.
- The model's buffers (`load_buffers`).
- The copy of the starting weights, if the objective has a reference (`frozen.py`).
- From `state.json`: the step, the count of tokens, the optimizers' state that is no tensor, the
  guard's record of bad steps, float16's loss scale, and each objective's state.

The position in the data is in `state.json` too. It is read earlier, when the job is resolved, and
reaches the trainer as `RunSpec.position`.

The checkpoint also describes the model, the tokenizer and the optimizers' classes. Resolving takes
those, or checks the config against them (`resolve/resume.py`), and an export needs them.

A resume derives the rest, which is therefore not saved:

- The learning rates follow from replaying the config's schedule up to the step. If the job was
  made longer, its history says at which step it warmed up again (`RunSpec.rewarm`). The optimizers'
  arguments come from the config.
- All random numbers, such as dropout's, follow from the seed and the step or the sample's number.
- The mesh and the gradient accumulation follow from the config and the number of ranks.
- Any other frozen model, such as a teacher, is read again from its own weights (`load_frozen`).

A new job takes only the `forced_load_parts` of its `forced_load_path`: "model", "optimizer" with
the guard and loss scale, "scheduler" for the step and tokens, and "data". Without "optimizer",
`load_starting_weights` reads the weights alone, and draws from the seed whatever they lack.
"""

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
from maester.models.layers.base import buffer_specs, declared, reset_buffers
from maester.models.layers.parameters import ParameterSpec
from maester.models.spec import parameter_shapes
from maester.models.transforms.new_tokens import grown_table, with_twins_redrawn
from maester.models.transforms.reference import original_of
from maester.objectives.load_balancing import LoadBalancing
from maester.objectives.registry import Objectives
from maester.parallel.shards import Part, fill
from maester.resolve.start import Start


def load_starting_weights(start: Start, model: Decoder, world: World, seed: int) -> None:
    """Loads the starting weights and the buffers, without any optimizer state.

    What the start lacks is drawn from the seed: new adapters, new tokens' rows, or all weights.
    The copies of adapters that a reference has are left to `frozen.py`.
    """
    _require_same_weights(start, world)
    unfilled = {name: x for name, x in model.named_parameters() if not original_of(name)}
    declarations = declared(model)
    source = start.model.architecture if start.model else model.architecture
    old_shapes = parameter_shapes(model.architecture.changed(vocab_size=source.vocab_size))
    speech_adapter = [name for name in unfilled if name.startswith(hf_speech.PREFIX)]
    # A base model's rows for turn tokens may be copies of each other, and are then drawn anew.
    redrawn = _trained_tables(model) if start.unlearnt_tokens else []

    # First come the weights that are stored just as this model has them.
    with world.agreeing():
        stored = StoredWeights(start.checkpoint) if start.checkpoint else None
        if stored and start.state:
            if start.has_lora:
                unchanged = [name for name in unfilled if name not in speech_adapter]
            else:  # The checkpoint has the plain model's parameters.
                unchanged = [
                    name
                    for name, weight in unfilled.items()
                    if old_shapes.get(name) == weight.shape and name not in redrawn
                ]
            if start.state.speech:
                unchanged += speech_adapter
            stored.load({name: unfilled.pop(name) for name in unchanged})
        elif speech_adapter and start.exported_speech and start.hf_folder:
            exported = hf_speech.read_input_adapter(start.hf_folder)
            adapter = {name: unfilled.pop(name) for name in speech_adapter}
            fill(adapter, lambda name, _, part: exported[name][part])

    # The others are made shard by shard. A `part` is the slices of a tensor that a rank holds.
    @lru_cache(1)
    def read_whole(name: str) -> Tensor:
        assert stored
        return stored.read(name, old_shapes[name])

    def read_old(name: str, part: Part) -> Tensor:
        """Reads part of a weight as the start has it."""
        if start.hf_weights:
            return start.hf_weights.read(name, part)
        return read_whole(name)[part]

    def read_plain(name: str, spec: ParameterSpec, part: Part) -> Tensor:
        """Returns part of an unquantized weight, with the rows of any new tokens."""
        if spec.is_added or not (stored or start.hf_weights):
            return initial_weights(seed, name, spec, part)
        read_part: Callable[[Part], Tensor] = partial(read_old, name)
        if old_shapes[name] != spec.shape:
            read_part = partial(grown_table, read_part, old_shapes[name][0], seed, name, spec)
        if name in redrawn:
            return with_twins_redrawn(read_part, start.unlearnt_tokens, seed, name, spec, part)
        return read_part(part)

    def read(name: str, shape: tuple[int, ...], part: Part) -> Tensor:
        """Returns part of a weight in the form in which its layer keeps it, such as NF4."""
        layer, key = declarations[name]
        spec = declarations[name].spec
        if shape == spec.shape:
            return read_plain(name, spec, part)
        # A conversion needs whole matrices, but only those of the rank's own experts.
        expert_dims = len(spec.shape) - 2
        matrices = (*part[:expert_dims], *(slice(0, size) for size in spec.shape[expert_dims:]))
        converted = layer.from_plain(key, read_plain(name, spec, matrices).to(world.device))
        all_experts = (slice(None),) * expert_dims
        return converted[(*all_experts, *part[expert_dims:])]

    with world.agreeing():
        fill(unfilled, read)
    load_buffers(start, model, world)


def _require_same_weights(start: Start, world: World) -> None:
    """Refuses weights whose files differ between hosts, as each rank reads only its own shard."""
    if start.hf_weights and start.hf_folder:
        paths = {*start.hf_weights.paths, start.hf_folder / hf_speech.WEIGHTS_FILE}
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
    """Loads a model that is only run and never trained, such as a teacher."""
    if start.checkpoint:
        require_valid(start.checkpoint, world)
    load_starting_weights(start, model, world, seed)
    if LoadBalancing.applies_to(model):  # Format version 1 has the routers' biases in its state.
        load_objective_states(start, {"routers": LoadBalancing(model, world.device)})


def load_buffers(start: Start, model: Decoder, world: World) -> None:
    """Loads the model's buffers. One that the start lacks takes its initial value."""
    with world.agreeing():
        specs = buffer_specs(model)
        stored = StoredWeights(start.checkpoint) if start.checkpoint and specs else None
        reset_buffers(model)
        for name, buffer in model.named_buffers():
            if stored and name in stored:
                stored.load({name: buffer})
            elif start.hf_weights and name in start.hf_weights.places:
                buffer.copy_(start.hf_weights.read(name, (slice(0, len(buffer)),)))


def load_objective_states(start: Start, objectives: Objectives) -> None:
    """Gives each objective the state that the checkpoint has under its key, if there is any."""
    # These are the keys of state.json that `State` does not declare.
    saved = (start.state.model_extra or {}) if start.state else {}
    for key, objective in objectives.items():
        if saved.get(key) is not None:
            objective.load_state(saved[key], weights_only="optimizer" not in start.parts)
