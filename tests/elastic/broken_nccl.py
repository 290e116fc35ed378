"""A loop that meets NCCL errors between its updates, and then one in every group."""

import torch
from horovod.common.exceptions import HorovodInternalError

import hvdclip


@hvdclip.elastic_run
def train(state):
    if state.done < 7:
        state.optimizer.step()
        state.done += 1
        state.commit()
    if state.done == 7:
        print("an attempt", flush=True)
    raise HorovodInternalError("ncclCommInitRank failed: invalid usage")


if __name__ == "__main__":
    model = torch.nn.Linear(1, 1)
    train(hvdclip.ElasticState(model, torch.optim.SGD(model.parameters()), done=0))
