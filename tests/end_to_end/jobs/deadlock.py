import torch
import torch.distributed as dist
from scenario import play


def ring_sends_first(rank):
    dist.send(torch.ones(4), (rank + 1) % 3)  # !
    dist.recv(torch.ones(4), (rank - 1) % 3)


def waits_before_sending(rank):
    receiving = dist.irecv(torch.ones(4), 1 - rank)
    receiving.wait()  # !
    dist.isend(torch.ones(4), 1 - rank).wait()


def groups_in_another_order(rank):
    tensor, data = dist.new_group(), dist.new_group()
    for step in range(4):
        for group in (data, tensor) if (rank, step) == (3, 2) else (tensor, data):
            dist.all_reduce(torch.ones(4), group=group)  # !


def message_against_collective(rank):
    if rank == 1:
        dist.recv(torch.ones(4), 0)  # !
    dist.barrier()
    if rank == 0:
        dist.send(torch.ones(4), 1)


def batch_without_its_send(rank):
    ops = [dist.P2POp(dist.irecv, torch.ones(4), 1 - rank)]
    for work in dist.batch_isend_irecv(ops):  # !
        work.wait()


def beside_a_loader_and_a_progress_bar(rank):
    from tqdm import tqdm

    for batch in tqdm(torch.utils.data.DataLoader(range(64), num_workers=1)):
        dist.recv(batch, 1 - rank)  # !


def another_group_than_usual(rank):
    row, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
    column, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    for step in range(5):
        dist.all_reduce(torch.ones(4), group=row)
        dist.all_reduce(torch.ones(8), group=None if (rank, step) == (3, 2) else column)  # !


if __name__ == "__main__":
    play(globals())
