"""Collectives over Horovod, torch.distributed or one process."""
