"""Small tasks for lm-eval in the toy corpus's words, and what its transformers back end says."""

import json
import random
from contextlib import chdir
from unittest import mock

ANIMALS = ["the", "cat", "dog", "sees", "chases", "a", "small", "bird", "and", "sleeps"]
NUMBERS = ["one", "two", "three", "plus", "minus", "is", "seven", "twelve"]
_MEAN = {"aggregation": "mean", "higher_is_better": True}


def write_task(folder, name, **fields):
    """Writes a task's YAML file, by default for multiple choice. Its values are JSON."""
    data = {"data_files": {"test": "items.jsonl", "train": "shots.jsonl"}}
    common = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
    common |= {"training_split": "train", "doc_to_text": "{{question}}"}
    choice = {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": x, **_MEAN} for x in ("acc", "acc_norm")],
    }
    table = {"task": name, **common, **({} if "output_type" in fields else choice), **fields}
    functions = {k: table.pop(k) for k in list(table) if str(table[k]).startswith("!function")}
    lines = [f"{key}: {json.dumps(value)}" for key, value in table.items()]
    lines += [f"{key}: {value}" for key, value in functions.items()]
    (folder / f"{name}.yaml").write_text("\n".join(lines))


def write_tasks(folder, count=23):
    """Writes a task of each kind: `pick` chooses, `say` generates and `read` scores whole texts.

    The group `both` has `pick` and `again`, which has no context.
    """
    folder.mkdir(exist_ok=True)
    chance = random.Random(1)

    def words(choices, most):
        return " ".join(chance.choices(choices, k=chance.randint(1, most)))

    def item(n):
        own, other = (ANIMALS, NUMBERS) if n % 2 else (NUMBERS, ANIMALS)
        start = words(own, 2)
        choices = [f"{start} {words(own, 3)}", f"{start} {words(other, 3)}", words(other, 1), start]
        question = words(own, 40 if n == 4 else 12) + (" " if n == 2 else "")
        return {"question": question, "choices": choices, "answer": n % 3, "text": words(own, 60)}

    for name, size in (("items", count), ("shots", 6)):
        lines = (json.dumps(item(n)) + "\n" for n in range(size))
        (folder / f"{name}.jsonl").write_text("".join(lines))
    write_task(folder, "pick")
    write_task(folder, "again", doc_to_text="", num_fewshot=0)
    first = {"function": "regex", "regex_pattern": "(cat|one|the|is)"}
    write_task(
        folder,
        "say",
        output_type="generate_until",
        doc_to_target="{{choices[3].split()[0]}}",
        generation_kwargs={"until": [" bird", "minus t"], "max_gen_toks": 14},
        filter_list=[{"name": "first", "filter": [first, {"function": "take_first"}]}],
        metric_list=[{"metric": "exact_match", **_MEAN}],
    )
    write_task(
        folder,
        "read",
        output_type="loglikelihood_rolling",
        doc_to_text="",
        doc_to_target="text",
        num_fewshot=0,
        metric_list=[{"metric": "bits_per_byte"}],
    )
    group = {"group": "both", "task": ["pick", "again"]}
    group |= {"aggregate_metric_list": [{"metric": "acc", "weight_by_size": True}]}
    (folder / "both.yaml").write_text(json.dumps(group))
    return folder


def their_results(export, folder, tasks, **options):
    """Returns lm-eval's scores under our names, and each task's requests with their answers."""
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    model = HFLM(str(export), device="cpu", dtype="float32", batch_size=1)
    manager = TaskManager(include_path=str(folder), include_defaults=False)
    with chdir(folder), mock.patch("lm_eval.evaluator.add_env_info"):  # That takes seconds.
        found = lm_eval.simple_evaluate(
            model, tasks=tasks, task_manager=manager, bootstrap_iters=0, **options
        )
    scores = {
        f"eval/{task}/{key.replace(',none', '')}": float(value)
        for task, results in found["results"].items()
        for key, value in results.items()
        if "," in key and "stderr" not in key
    }
    answers = {
        task: [
            (arguments, answer[0])
            for each in samples
            for arguments, answer in zip(each["arguments"], each["resps"], strict=True)
        ]
        for task, samples in found["samples"].items()
    }
    return scores, answers
