"""Fits a small regression with plain DDP. Hydra configures it, and it logs in a format of its own."""

import logging
import os

import hydra
import torch
import torch.distributed as dist
from omegaconf import DictConfig

log = logging.getLogger(__name__)


@hydra.main(config_path=".", config_name="config", version_base="1.3")
def main(config: DictConfig) -> None:
    dist.init_process_group("gloo")
    network = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
    optimizer = hydra.utils.instantiate(config.optimizer, network.parameters())
    done = 0
    if config.resume:
        done, weights, moments = torch.load(config.resume)
        network.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    model = torch.nn.parallel.DistributedDataParallel(network)
    for step in range(done + 1, config.steps + 1):
        torch.manual_seed(step * dist.get_world_size() + dist.get_rank())
        inputs = torch.randn(64, 16)
        error = torch.nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True))
        optimizer.zero_grad()
        error.backward()
        optimizer.step()
        if dist.get_rank() == 0 and step % 50 == 0:
            log.info("update %d: squared error %.5f", step, error.item())
        if dist.get_rank() == 0 and step % config.save_every == 0:
            torch.save((step, network.state_dict(), optimizer.state_dict()), "model.new")
            os.replace("model.new", "model.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
