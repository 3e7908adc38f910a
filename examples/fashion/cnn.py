"""A CNN on Fashion-MNIST under DDP, written as an ordinary function that trainstack calls once for each rank."""

import gzip
import os
import urllib.request
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from trainstack_trainer import report

SOURCE = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion"


def load(folder: Path, name: str, header: int) -> torch.Tensor:
    path = folder / f"{name}-ubyte.gz"
    if dist.get_rank() == 0 and not path.exists():  # One rank downloads, and the others wait for it.
        folder.mkdir(parents=True, exist_ok=True)
        Path(urllib.request.urlretrieve(f"{SOURCE}/{path.name}", f"{path}.part")[0]).rename(path)
    dist.barrier()
    return torch.frombuffer(bytearray(gzip.decompress(path.read_bytes())), dtype=torch.uint8, offset=header)


def network() -> nn.Module:
    first = nn.Conv2d(1, 20, 5), nn.ReLU(), nn.MaxPool2d(2)
    second = nn.Conv2d(20, 50, 5), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(800, 500), nn.ReLU(), nn.Linear(500, 10))


def train(data: str, epochs: int = 3, lr: float = 0.1, batch: int = 100) -> None:
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    images = load(Path(data), "train-images-idx3", 16).view(-1, 1, 28, 28).to(device)
    labels = load(Path(data), "train-labels-idx1", 8).long().to(device)

    model = nn.parallel.DistributedDataParallel(network().to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9)
    checkpoint, done = Path(os.environ["TRAINSTACK_OUTPUT"], "checkpoint.pt"), 0
    if checkpoint.exists():
        done, weights, momentum = torch.load(checkpoint, map_location=device)
        model.module.load_state_dict(weights)
        optimizer.load_state_dict(momentum)

    for epoch in range(done, epochs):
        order = torch.randperm(len(images), generator=torch.Generator().manual_seed(epoch))
        for chosen in order[: len(order) // ranks * ranks][rank::ranks].split(batch):
            loss = nn.functional.cross_entropy(model(images[chosen] / 255), labels[chosen])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if rank == 0:
            torch.save((epoch + 1, model.module.state_dict(), optimizer.state_dict()), f"{checkpoint}.part")
            os.replace(f"{checkpoint}.part", checkpoint)
        report(step=epoch + 1, steps=epochs, loss=loss, checkpoint=str(checkpoint))
    dist.destroy_process_group()
