import torch
import torch.distributed as dist
from scenario import play


def root(rank):
    dist.broadcast(torch.ones(4), src=1 if rank == 1 else 0)  # !
    dist.barrier()


def short_last_batch(rank):
    for step in range(3):
        scores = torch.ones(2 if (rank, step) == (2, 2) else 4)
        dist.all_gather([torch.empty_like(scores) for _ in range(3)], scores)  # !


def dtype_of_one_width(rank):
    dist.all_reduce(torch.ones(4, dtype=torch.float16 if rank == 0 else torch.bfloat16))  # !
    dist.barrier()


def reduce_op_in_two_branches(rank):
    if rank == 1:
        dist.all_reduce(torch.ones(4), dist.ReduceOp.MIN)  # !
    else:
        dist.all_reduce(torch.ones(4), dist.ReduceOp.MAX)
    dist.barrier()


def reduce_scatter_size(rank):
    size = 3 if rank == 0 else 2
    dist.reduce_scatter_tensor(torch.empty(size), torch.ones(3 * size))  # !
    dist.barrier()


def splits(rank):
    expected = [1, 1, 1] if rank == 1 else [2, 2, 2]
    dist.all_to_all_single(torch.empty(sum(expected)), torch.ones(6), expected, [2, 2, 2])  # !
    dist.barrier()


def message_size(rank):
    if rank == 0:
        dist.send(torch.ones(8), 1)  # !
    else:
        dist.recv(torch.ones(4), 0)  # !
    dist.barrier()


def tag(rank):
    if rank == 0:
        dist.send(torch.ones(4), 1, tag=7)  # !
    elif rank == 1:
        dist.recv(torch.ones(4), 0, tag=8)  # !
    dist.barrier()


def new_group_ranks(rank):
    group = dist.new_group([0, 1, 2] if rank == 2 else [0, 1])  # !
    dist.all_reduce(torch.ones(1), group=group)
    dist.barrier()


def message_of_another_dtype(rank):
    for step in range(4):
        if rank == 0:
            dist.send(torch.ones(4, dtype=torch.int32 if step == 2 else None), 1)  # !
        else:
            dist.recv(torch.ones(4), 0)


if __name__ == "__main__":
    play(globals())
