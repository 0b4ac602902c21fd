"""How the driver splits a batch over ranks and merges what they return, with stand-ins for the ranks."""

import asyncio

import torch
from support.trees import MIXED, batch_of, episode

from strop.learning.backend import Job
from strop.learning.balance import assign_episodes
from strop.learning.fsdp import Fsdp2Backend
from strop.learning.learner import LearnerSettings, Output
from strop.learning.rank import RankInfo
from strop.learning.sharded import ShardedLearner, WorkerGroup
from strop.learning.sharding_plan import ShardingPlan
from strop.models.loading import files
from strop.models.memory.footprint import Footprint
from strop.models.settings import ModelSettings


class EchoRank:
    """Returns the column `weight` for its slice of a share's tokens. An early stage of a pipeline returns no values."""

    def __init__(self, data_parallel_rank, is_last_stage):
        self.info = RankInfo(data_parallel_rank, 32)
        self._is_last_stage = is_last_stage

    async def call(self, method, shares, loss, backward):
        return {size: self._output(batch, size) for size, batch in shares.items()}

    def _output(self, batch, context_size):
        weights = batch.columns["weight"]
        is_here = torch.arange(len(weights)) % context_size == self.info.data_parallel_rank % context_size
        return Output({"weight": weights * is_here} if self._is_last_stage else {}, len(weights), 10 * len(weights))


def test_values_come_back_in_the_batchs_order_and_work_is_counted_once():
    ranks = [EchoRank(rank, is_last_stage) for is_last_stage in (False, True) for rank in range(4)]
    learner = ShardedLearner(WorkerGroup([]), ranks, [rank.info for rank in ranks], 4)
    batch = batch_of([episode(3, 1, 20), *MIXED, episode(4, 1, 50), episode(5, 1, 21)])
    assert list(assign_episodes(batch.episodes, 4, 32, 4)) == [1, 2, 4]
    output = asyncio.run(learner.forward(batch))
    assert output.values["weight"].equal(batch.columns["weight"])
    assert (output.computed_tokens, output.flops) == (len(batch.denominators), 10 * len(batch.denominators))


def test_the_memory_plan_knows_that_a_plan_keeps_frozen_weights_in_fp32(model_folder):
    model = ModelSettings(path=model_folder(), lora={"rank": 2})
    job = Job(LearnerSettings(shard_ranks=2), model, files.load_config(model.path), 8)
    footprint = Footprint.of(job.config, model, torch.bfloat16)
    plain, in_fp32 = (
        Fsdp2Backend(ShardingPlan(None, None, keeps_frozen_in_fp32=keeps)).bytes_held(job, footprint)
        for keeps in (False, True)
    )
    assert plain == footprint.training_state // 2
    assert in_fp32 - plain == footprint.parameters - footprint.trained  # two more bytes each, over two ranks
