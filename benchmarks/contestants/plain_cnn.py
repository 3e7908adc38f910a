"""The CNN as tutorials train it: a DataLoader over a data set in memory, a DistributedSampler, and DDP."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from examples.fashion.cnn import network
from trainstack_trainer.data.fashion_mnist import DEBIAN_FOLDER, read_split
from trainstack_trainer.options import Options, parse_options


def train(options: Options) -> None:
    dist.init_process_group("gloo")
    images, labels = read_split(DEBIAN_FOLDER, "train")
    data = TensorDataset(images.unsqueeze(1) / 255, labels)
    loader = DataLoader(data, options.micro_batch, sampler=DistributedSampler(data))
    model = nn.parallel.DistributedDataParallel(network())
    optimizer = torch.optim.SGD(model.parameters(), lr=options.lr, momentum=0.9)
    for step, (inputs, targets) in zip(range(1, options.steps + 1), loader, strict=False):
        loss = nn.functional.cross_entropy(model(inputs), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % options.log_every == 0 and dist.get_rank() == 0:
            print(f"step {step}/{options.steps}  loss {loss.item():.4f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    train(parse_options(sys.argv[1]))
