"""What a container is given. No container runs here."""

from maester.cluster.binds import binds
from maester.job.folder import JobFolder


def file(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    return path


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)
    return path


def test_all_that_the_job_reads_and_writes_is_bound(chatty, tmp_path):
    top = tmp_path / "top"
    file(top / "cache" / "blobs" / "1")
    link(top / "cache" / "snapshot" / "deep" / "a.jsonl", "../../blobs/1")
    link(top / "home" / "data", link(top / "hop" / "data", top / "cache" / "snapshot"))
    link(top / "cache" / "snapshot" / "gone", top / "nowhere" / "a")
    link(top / "cache" / "snapshot" / "loop", "loop")
    link(top / "globbed" / "x" / "b.jsonl", file(top / "held" / "b.jsonl"))
    file(top / "pair" / "c.bin")
    link(top / "pair" / "c.idx", file(top / "indexes" / "c.idx"))
    link(top / "tokenizer" / "tokenizer.json", file(top / "vocabulary" / "tokenizer.json"))
    python = link(top / "venv" / "bin" / "python", file(top / "conda" / "bin" / "python3"))
    file(top / "unrelated" / "a")
    config = chatty(
        tokenizer_name=top / "tokenizer",
        sft={"packed_path": file(top / "packed" / "chats.arrow")},
        dataset={
            "data_dirs": [top / "home" / "data", top / "pair" / "c"],
            "eval_dirs": [top / "globbed" / "*" / "*.jsonl"],
        },
    )
    job = JobFolder.of(config)
    link(job.checkpoints, file(top / "big" / "a").parent)

    names = "big cache/blobs cache/snapshot conda globbed held home hop indexes packed pair"
    expected = [top / name for name in f"{names} tokenizer venv vocabulary".split()]
    assert binds([config], job.root, str(python)) == [job.root.parent, *expected]


def test_a_teacher_tasks_and_a_codec_are_bound(tiny, spoken, tmp_path):
    teacher, tasks, codec = (file(tmp_path / x / "a").parent for x in ("teacher", "tasks", "codec"))
    taught = tiny(distillation={"teacher": teacher}, evaluation={"include_path": tasks})
    configs = [taught, spoken(speech={"codec": codec})]
    assert {teacher, tasks, codec} <= {*binds(configs, JobFolder.of(taught).root, None)}


def test_the_images_own_python_is_not_hidden(tiny, tmp_path):
    root = JobFolder.of(tiny()).root
    without = binds([tiny()], root, None)
    assert binds([tiny()], root, "/usr/bin/env") == binds([tiny()], root, "python") == without
    for name, target in {"a": "/usr/bin/env", "b": "/opt/only-in-the-image/bin/python"}.items():
        python = link(tmp_path / name / "bin" / "python", target)
        assert {*binds([tiny()], root, str(python))} == {*without, tmp_path / name}


def test_links_into_many_folders_need_few_binds(tiny, tmp_path):
    for number in range(100):
        link(tmp_path / "farm" / f"{number}.txt", file(tmp_path / "store" / str(number) / "a.txt"))
    config = tiny(dataset={"data_dirs": [tmp_path / "farm", file(tmp_path / "a" / "b" / "c.txt")]})
    found = binds([config], JobFolder.of(config).root, None)
    assert [x.name for x in found if x.is_relative_to(tmp_path)] == ["b", "farm", "jobs", "store"]
