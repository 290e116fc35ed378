"""A loop that meets, in every group, the error of two workers on one GPU."""

from horovod.common.exceptions import HorovodInternalError

import hvdclip


@hvdclip.elastic_run
def train(state):
    print("an attempt", flush=True)
    raise HorovodInternalError("ncclCommInitRank failed: invalid usage")


if __name__ == "__main__":
    train(hvdclip.ElasticState())
