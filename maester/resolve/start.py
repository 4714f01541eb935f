"""Where the weights come from: the job's checkpoint, else `forced_load_path`, else the seed."""

import tempfile
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, get_args

from maester.checkpoint.fetching import fetch_weights, place_of
from maester.checkpoint.migrations import migrated_position
from maester.checkpoint.state import TOKENIZER_FOLDER, State, read_state
from maester.checkpoint.store import require_valid
from maester.config import Config
from maester.config.architecture import BACKEND, Architecture
from maester.config.settings import DatasetSettings, LoadPart
from maester.config.speech import SpeechSettings
from maester.data.dataset import Dataset, Position
from maester.data.tokenizer import Tokenizer, load_tokenizer
from maester.data.tokenizer.files import MAIN_FILE, PATTERNS, has_tokenizer
from maester.errors import UserError
from maester.files import absolute_if_local
from maester.hf import speech as hf_speech
from maester.hf.generation import GENERATION_FILE, for_tokenizer, read_generation
from maester.hf.weights import (
    HfWeights,
    fetch_hf_weights,
    is_multimodal,
    locate_hf_weights,
    read_hf_architecture,
)
from maester.hub import fetch
from maester.job.folder import JobFolder, fetched_weights, find_checkpoints
from maester.models.registry import FIXED_BY_WEIGHTS, describe, differences
from maester.models.spec import ModelSpec, parameter_layouts
from maester.resolve.model import speech_differences
from maester.speech import model as speech_model
from maester.urls import is_url

_SETTING = "forced_load_path"


@dataclass(frozen=True)
class Start:
    """Describes what a job starts from. Without any field set, that is fresh weights."""

    name: str | None = None
    """This is `forced_load_path`, made absolute."""
    architecture: Architecture | None = None
    """This supplies the sizes that the config leaves out."""
    checkpoint: Path | None = None
    state: State | None = None
    """This is the checkpoint's `state.json`."""
    parts: tuple[LoadPart, ...] = ()
    """These parts are taken from the checkpoint. A resume takes all."""
    resumes: bool = False
    """The checkpoint is the job's own."""
    is_foreseen: bool = False
    """The checkpoint does not exist yet, and will end the stage before this one."""
    hf_weights: HfWeights | None = None
    generation: dict[str, Any] = field(default_factory=dict)
    is_multimodal: bool | None = False
    """This and `generation` go into the `State` of each checkpoint that the job saves."""
    exported_speech: SpeechSettings | None = None
    exported_checksums: dict[str, str] = field(default_factory=dict)
    hf_folder: Path | None = None
    unlearnt_tokens: tuple[int, ...] = ()
    """The job trains these ids, and the starting weights may never have seen them."""

    @property
    def tokenizer_name(self) -> str | None:
        return self.state.tokenizer_name if self.state else self.name

    @property
    def has_lora(self) -> bool:
        return bool(self.state and self.state.lora)

    @property
    def has_reference(self) -> bool:
        """Says whether a checkpoint's training goes on, and with it the reference that it holds."""
        state = self.state_for("optimizer")
        return bool(state and state.has_reference)

    def tokenizer_folder(self) -> Path:
        if self.checkpoint:
            return self.checkpoint / TOKENIZER_FOLDER
        return fetch(str(self.name), PATTERNS, _SETTING)

    @cached_property
    def own_tokenizer(self) -> Tokenizer | None:
        """Loads the weights' tokenizer as a job would that takes it from them, if they have one."""
        if not (self.checkpoint or self.name) or not has_tokenizer(
            folder := self.tokenizer_folder()
        ):
            return None
        name = str(folder if self.checkpoint else self.name)
        try:
            return load_tokenizer(name, DatasetSettings(eos_token=-1), bool(self.checkpoint))
        except UserError:
            if (folder / MAIN_FILE).is_file():
                raise
            return None  # It needs the model's own code, as Kimi's does.

    def state_for(self, part: LoadPart) -> State | None:
        """Returns the checkpoint's state if that part is taken from it."""
        return self.state if part in self.parts else None

    @property
    def progress(self) -> tuple[int, int]:
        """Returns the steps and the tokens that are done."""
        return (state.step, state.tokens) if (state := self.state_for("scheduler")) else (0, 0)

    @property
    def saved_data(self) -> dict[str, Any]:
        return state.data if (state := self.state_for("data")) else {}

    def without_position(self) -> "Start":
        """Returns a copy to send to all ranks. The position is left out, as it grows with the
        lanes."""
        return replace(self, state=self.state and self.state.model_copy(update={"data": {}}))

    def base_model(self, model: Architecture) -> str | None:
        """Returns the name by which transformers loads the very model that LoRA has frozen."""
        if self.state:
            is_same = self.state.lora and not differences(model, self.state.architecture)
            return self.state.base_model if is_same else None
        is_theirs = self.architecture and not differences(model, self.architecture)
        return self.name if is_theirs else None

    def position_in(self, data: Dataset) -> tuple[Position, list[str]]:
        """Returns the position from which the job goes on in that data, and warnings."""
        if (state := self.state_for("data")) is None:
            return Position(), []
        try:
            saved, of_migration = migrated_position(state.data, data, self.checkpoint, state.step)
            position, warnings = data.restore(saved)
        except UserError as error:
            other_way = (
                "start a new job_name with this job as its forced_load_path"
                if self.resumes
                else "take 'data' out of forced_load_parts"
            )
            raise UserError(
                f"The job cannot go on where step {state.step} left the data. {error} Otherwise "
                f"undo the change, or {other_way}."
            ) from None
        return position, [*of_migration, *warnings]

    @property
    def model(self) -> ModelSpec | None:
        """Returns the model that the starting weights belong to, if there are any."""
        if self.state:
            return self.state.model
        if self.architecture is None:
            return None
        return ModelSpec(
            self.architecture,
            speech=self.exported_speech,
            speech_checksums=self.exported_checksums,
        )

    def with_checksums(self, spec: ModelSpec, datasets: Iterable[object] = ()) -> ModelSpec:
        """Returns the model with the checksums of its speech's frozen models.

        Refuses folders and `datasets` of other ones than these weights were trained with.
        """
        if spec.speech is None:
            return spec
        stored = self.model.speech_checksums if self.model else {}
        owner = str(self.checkpoint or self.name or "the stage before")
        found = speech_model.verified_checksums(spec.speech, stored, owner, datasets)
        return replace(spec, speech_checksums=found)

    def with_tokenizer(self, name: str, tokenizer: Tokenizer) -> "Start":
        """Returns a copy whose stop tokens are ids of the job's tokenizer."""
        if self.tokenizer_name in (None, name) or not self.generation:
            return self
        if self.own_tokenizer is None:
            return self
        with tempfile.TemporaryDirectory() as folder:  # This copy has all its added tokens.
            self.own_tokenizer.save(Path(folder))
            stops = for_tokenizer(self.generation, Path(folder), tokenizer)
        return replace(self, generation=stops)

    def with_weights_for(self, spec: ModelSpec) -> "Start":
        """Checks that the starting weights fit the model, and fetches them."""
        if self.resumes or self.name is None or self.architecture is None:
            return self
        model = spec.architecture
        is_grown = model.vocab_size > self.architecture.vocab_size
        if is_grown:
            model = model.changed(vocab_size=self.architecture.vocab_size)
        if is_grown and ("optimizer" in self.parts or self.has_lora):
            raise UserError(
                f"{_SETTING}: {self.name} has no optimizer state or adapters for new tokens. Start "
                "from its export, with only 'model' in forced_load_parts."
            )
        changed = differences(model, self.architecture)
        # Whether a Hugging Face model can be tied shows in its files.
        tying = {} if self.checkpoint else {"tie_embeddings": model.tie_embeddings}
        reshaped = parameter_layouts(model) != parameter_layouts(self.architecture.changed(**tying))
        if reshaped or changed.keys() & FIXED_BY_WEIGHTS:
            raise UserError(
                f"{_SETTING}: the config's model is not that of {self.name}: {describe(changed)}. "
                "To take its own, remove model_name, flavor and the settings that change sizes."
            )
        theirs = self.model
        assert theirs
        must_match = theirs.lora or "optimizer" in self.parts
        if must_match and (changed := spec.adapter_differences(theirs)):
            raise UserError(
                f"{_SETTING}: {self.name} has other adapters: {describe(changed)}. Start from its "
                "export, in which they are merged."
            )
        has_speech_adapter = spec.speech and (theirs.speech or "optimizer" in self.parts)
        if has_speech_adapter and (changed := speech_differences(spec, theirs)):
            raise UserError(
                f"{_SETTING}: {self.name} has another input adapter: {describe(changed)}."
            )
        if self.checkpoint:
            return self
        folder = fetch_hf_weights(self.name, _SETTING)
        is_tied = self.architecture.tie_embeddings or model.tie_embeddings
        return replace(self, hf_weights=locate_hf_weights(folder, model, is_tied), hf_folder=folder)


def find_start(config: Config, own: Path | None) -> Start:
    """Returns what the job starts from. `own` is its checkpoint to resume from, if it has one."""
    start = _find_weights(config, own)
    if state := start.state:
        start = replace(start, generation=state.generation, is_multimodal=state.base_is_multimodal)
    return start


def _find_weights(config: Config, own: Path | None) -> Start:
    name = config.forced_load_path
    if name and is_url(name):  # From here on, its copy stands for it.
        name = str((place_of if own else fetch_weights)(name, fetched_weights(config)))
    name = absolute_if_local(name) if name else None
    if own:  # The starting weights are not needed again, and may be gone.
        state = read_state(own)
        return Start(
            name,
            architecture=state.architecture if name else None,
            checkpoint=own,
            state=state,
            parts=get_args(LoadPart),
            resumes=True,
        )
    if name is None:
        return Start()
    folder = fetch(name, ["config.json", GENERATION_FILE, hf_speech.SETTINGS_FILE], _SETTING)
    if checkpoints := find_checkpoints(folder):
        newest = checkpoints[-1]
        require_valid(newest, tensors=False)  # All ranks check the tensors later.
        state = read_state(newest)
        return Start(
            str(newest),
            architecture=state.architecture,
            checkpoint=newest,
            state=state,
            parts=tuple(config.forced_load_parts),
        )
    architecture = read_hf_architecture(folder, config.model_name == BACKEND)
    if set(config.forced_load_parts) != {"model"}:
        raise UserError(f"forced_load_parts: {name} is no checkpoint, and has only a 'model'.")
    exported_speech, exported_checksums = hf_speech.read_speech(folder)
    return Start(
        name,
        architecture,
        generation=read_generation(folder),
        is_multimodal=is_multimodal(folder),
        exported_speech=exported_speech,
        exported_checksums=exported_checksums,
    )


def newest_start(config: Config, damaged: Collection[int] = ()) -> Start:
    """Returns the start from the job's newest checkpoint, passing over the `damaged` steps."""
    job = JobFolder.of(config)
    steps = [step for step in job.saved_steps() if step not in damaged]
    return find_start(config, job.checkpoint(steps[-1]) if steps else None)
