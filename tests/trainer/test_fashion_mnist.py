"""On a few made-up images in the real format."""

import gzip
import hashlib
import http.server
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from trainstack_trainer.data import fashion_mnist
from trainstack_trainer.errors import TrainerError
from trainstack_trainer.options import FashionOptions
from trainstack_trainer.workloads import Setting, Share, create_workload


@pytest.fixture
def files(tmp_path):
    """Every pixel of an image is the image's number."""
    (folder := tmp_path / "files").mkdir()
    for split, count in [("train", 42), ("t10k", 7)]:
        images = struct.pack(">4I", 0x803, count, 28, 28) + b"".join(bytes([n]) * 784 for n in range(count))
        labels = struct.pack(">2I", 0x801, count) + bytes(n % 10 for n in range(count))
        (folder / f"{split}-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
        (folder / f"{split}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(labels))
    return folder


@pytest.fixture
def mirror(files, tmp_path, monkeypatch):
    """A server of the files, on a node without Debian's package."""
    sums = {path.name: hashlib.sha256(gzip.decompress(path.read_bytes())).hexdigest() for path in files.iterdir()}
    monkeypatch.setattr(fashion_mnist, "SHA256", sums)
    monkeypatch.setattr(fashion_mnist, "DEBIAN_FOLDER", tmp_path / "absent")
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            server.requests.append(self.path)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), lambda *given: Handler(*given, directory=files)) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_ranks_that_start_together_download_each_file_once(mirror, tmp_path):
    with ThreadPoolExecutor(4) as ranks:
        (folder,) = set(ranks.map(lambda _: fashion_mnist.find_folder(None, mirror.url, tmp_path), range(4)))
    assert sorted(mirror.requests) == sorted(f"/{name}" for name in fashion_mnist.SHA256)
    assert fashion_mnist.read_split(folder, "t10k")[1].tolist() == [*range(7)]


@pytest.mark.parametrize(
    ("content", "message"),
    [(gzip.compress(b"other"), "SHA-256"), (b"<html>", "cannot download")],
    ids=["altered", "not gzip"],
)
def test_a_wrong_download_is_not_kept(mirror, files, tmp_path, content, message):
    (files / "t10k-images-idx3-ubyte.gz").write_bytes(content)
    with pytest.raises(TrainerError, match=message):
        fashion_mnist.find_folder(None, mirror.url, tmp_path)
    assert [path.suffix for path in (tmp_path / "fashion-mnist").glob("*t10k*")] == [".lock"]


def test_a_given_folder_may_be_unpacked_but_must_be_whole(files):
    packed = files / "t10k-labels-idx1-ubyte.gz"
    packed.with_suffix("").write_bytes(content := gzip.decompress(packed.read_bytes()))
    packed.unlink()
    assert len(fashion_mnist.read_split(files, "t10k")[1]) == 7
    packed.with_suffix("").write_bytes(content[:-1])
    with pytest.raises(TrainerError, match="not a whole IDX file"):
        fashion_mnist.read_split(files, "t10k")
    with pytest.raises(TrainerError, match="cannot read the data"):
        fashion_mnist.read_split(files / "absent", "t10k")


def test_the_ranks_share_each_epoch_in_a_new_order(files, tmp_path):
    workload = create_workload(FashionOptions(data=(str(files),), micro_batch=7), Setting(2, tmp_path))
    assert workload.options.steps == 9
    batches = [workload.batch(step, Share(rank, 2, 7)) for step in range(1, 7) for rank in range(2)]
    images, labels = map(torch.cat, zip(*batches, strict=True))
    numbers = (images[:, 0, 0] * 255).round().long()
    assert torch.equal(numbers % 10, labels)
    first, second = numbers.view(2, 42).tolist()
    assert first != second and sorted(first) == sorted(second) == [*range(42)]


def test_two_ranks_report_the_losses_and_accuracy_of_one_and_a_finished_run_repeats_them(files, new_folder):
    options = {"workload": "fashion-mnist", "data": str(files), "epochs": 2, "log_every": 1}
    one, two = new_folder(), new_folder()
    one.train({**options, "micro_batch": 14})
    assert two.fork({**options, "micro_batch": 7}, ranks=2) == [(0, ""), (0, "")]
    assert dict(two.losses()) == pytest.approx(dict(one.losses()), abs=1e-4)
    scores = [[line for line in each.metrics() if "accuracy" in line] for each in (one, two)]
    assert scores[0] == scores[1] and [line["step"] for line in scores[0]] == [3, 6]
    one.metrics_file.unlink()
    one.train({**options, "micro_batch": 14})
    assert one.metrics()[-1]["accuracy"] == scores[0][-1]["accuracy"]


def test_a_resumed_run_gives_exactly_the_same_losses(files, new_folder):
    """The fused optimizer goes wrong silently unless the momentum is loaded in the weights' order in memory."""
    options = {"workload": "fashion-mnist", "data": str(files), "epochs": 2, "log_every": 1, "micro_batch": 14}
    resumed, uninterrupted = new_folder(), new_folder()
    assert not resumed.train(options, stop=True)
    assert resumed.train(options) and uninterrupted.train(options)
    assert resumed.losses() == uninterrupted.losses()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_gpu_goes_on_from_the_cpus_checkpoint_with_the_same_losses(files, new_folder, dtype):
    options = {"workload": "fashion-mnist", "data": str(files), "micro_batch": 7, "epochs": 1, "log_every": 1}
    gpu = new_folder()
    assert not gpu.train(options, stop=True)
    losses = gpu.complete({**options, "device": "cuda", "dtype": dtype}, 1)
    assert losses == pytest.approx(new_folder().complete(options, 1), abs=0.03)
    assert any("accuracy" in line for line in gpu.metrics())
