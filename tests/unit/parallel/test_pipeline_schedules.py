"""The schedules' orders, against those of `torch.distributed.pipelining`."""

from collections import Counter
from types import SimpleNamespace

import pytest
from torch.distributed import pipelining

from maester.parallel.pipeline.schedules import actions_of, stage_ranks, usable_microbatches

TORCH_SCHEDULES = {
    "gpipe": pipelining.ScheduleGPipe,
    "1f1b": pipelining.Schedule1F1B,
    "interleaved_1f1b": pipelining.ScheduleInterleaved1F1B,
    "zbv": pipelining.ScheduleZBVZeroBubble,
}
KINDS = {"FORWARD": "F", "FULL_BACKWARD": "B", "BACKWARD_INPUT": "I", "BACKWARD_WEIGHT": "W"}


def torch_order(schedule, ranks, microbatches):
    """Returns the stage and kind of each rank's passes.

    The microbatches' numbers are left out, as 1F1B in torch 2.13 has them wrong on the last rank.
    """
    owners = stage_ranks(schedule, ranks)
    stages = [
        SimpleNamespace(
            stage_index=stage, num_stages=len(owners), group_size=ranks, group_rank=0, submod=None
        )
        for stage, owner in enumerate(owners)
        if owner == 0
    ]

    class WithoutTransfers(TORCH_SCHEDULES[schedule]):
        def _prepare_schedule_with_comms(self, *_):
            """Skips working out the sends and receives, which takes long."""

    if len(stages) == 1:
        order = WithoutTransfers(stages[0], microbatches)._get_pipeline_order()
    else:
        order = WithoutTransfers(stages, microbatches).pipeline_order
    return [
        [
            (action.stage_index, KINDS[action.computation_type.name])
            for action in order[rank]
            if action and action.computation_type.name in KINDS
        ]
        for rank in range(ranks)
    ]


@pytest.mark.parametrize("schedule", TORCH_SCHEDULES)
@pytest.mark.parametrize("ranks", [2, 3, 4, 5, 8, 16])
def test_each_rank_has_torchs_order_and_takes_the_microbatches_in_turn(schedule, ranks):
    counts = {usable_microbatches(schedule, ranks, count) for count in range(3 * ranks + 4)}
    for microbatches in counts:
        ours = actions_of(schedule, ranks, microbatches)
        passes = [[(each.stage, each.kind) for each in own] for own in ours]
        assert passes == torch_order(schedule, ranks, microbatches), microbatches
        done = Counter()
        for stage, kind, microbatch in (each for own in ours for each in own):
            assert microbatch == done[stage, kind]
            done[stage, kind] += 1
        assert set(done.values()) == {microbatches}
