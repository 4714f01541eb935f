import torch


def relative_error(ours, theirs):
    ours, theirs = ours.detach().double().cpu(), theirs.detach().double().cpu()
    return ((ours - theirs).norm() / theirs.norm()).item()


def assert_all_close(ours, theirs, tolerance):
    """Each named tensor is within a relative tolerance. NaN, and a reference of zeros, fail."""
    assert ours.keys() == theirs.keys()
    errors = {name: relative_error(ours[name], theirs[name]) for name in theirs}
    wrong = {name: error for name, error in errors.items() if not error <= tolerance}
    assert not wrong, wrong


def assert_all_equal(ours, theirs):
    assert ours.keys() == theirs.keys()
    wrong = [
        name
        for name in theirs
        if ours[name].dtype != theirs[name].dtype or not torch.equal(ours[name], theirs[name])
    ]
    assert not wrong, wrong
