"""`maester demo`"""

from pathlib import Path

from maester.cli.arguments import Parser, positive
from maester.cli.spawn import spawn_ranks
from maester.config import load_config
from maester.config.loading import recipes
from maester.errors import printable
from maester.extras import install_command
from maester.job.folder import JobFolder

_CORPUS = Path("data/toy")
_PROMPTS = ["The return statement", "def __init__(self"]


def run(words: list[str]) -> int:
    about = f"Build a toy corpus in {_CORPUS}, train the demo recipe, and sample from its export."
    parser = Parser("demo", about, takes_settings=True)
    parser.add_argument("--nproc", type=positive, metavar="N", help="default: the GPUs, or 2")
    arguments, overrides = parser.parse_with_overrides(words)
    recipe = str(recipes()["demo"])
    config = load_config(recipe, overrides)

    import torch

    from maester.data.toy import TOY_TASK, build_toy_corpus, write_toy_task
    from maester.evaluation.harness_process import has_lm_eval
    from maester.hardware.device import device_type, has_bfloat16, ranks_to_spawn

    print(f"Building the corpus and its tokenizer in {_CORPUS}", flush=True)
    build_toy_corpus(_CORPUS)
    if has_lm_eval():
        task = {"evaluation.tasks": TOY_TASK, "evaluation.include_path": write_toy_task(_CORPUS)}
        overrides = {name: str(value) for name, value in task.items()} | overrides
    else:
        print(f"For a task score too, run: {install_command('eval')}", flush=True)
    device = torch.device(device_type(config.device))
    if not has_bfloat16(device):
        overrides = {"mixed_precision_param": "float32"} | overrides
    microbatches = (config.global_batch_size or 1) // config.microbatch_size
    most_ranks = max(n for n in range(1, ranks_to_spawn(device) + 1) if microbatches % n == 0)
    flags = [f"--{name}={value}" for name, value in overrides.items()]
    status = spawn_ranks(["train", recipe, *flags], arguments.nproc or most_ranks)
    export = JobFolder.of(config).export
    if status == 0 and export.exists():
        _print_samples(export)
    return status


def _print_samples(folder: Path) -> None:
    import torch
    import transformers

    from maester.kernels.libraries import quietly

    transformers.logging.disable_progress_bar()
    with quietly():  # transformers imports torchao.
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    torch.manual_seed(0)
    print(f"\nSamples from {folder}, loaded by transformers:")
    for prompt in _PROMPTS:
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        sample = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=60,
            do_sample=True,
            temperature=0.7,
            pad_token_id=tokenizer.eos_token_id,
        )
        print(printable(f"\n{tokenizer.decode(sample[0], skip_special_tokens=True)}"))
