"""The smallest distributed job. It imports inside the function, as the Kubeflow SDK demands."""


def all_reduce() -> None:
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    total = torch.ones(1)
    dist.all_reduce(total)
    if total.item() != 2:
        raise SystemExit(f"two ranks summed to {total.item()}")
    dist.destroy_process_group()


if __name__ == "__main__":
    all_reduce()
