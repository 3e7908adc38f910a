import sys

from trainstack_trainer.node.records import is_completed


def test_two_nodes_reduce_together(run, awkward):
    source = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        total = torch.tensor(dist.get_rank() + 1)
        dist.all_reduce(total)
        print(json.dumps([total.item(), sys.argv[1:], os.environ["PET_NNODES"], os.environ["odd.name"]]))
        json.dump(sys.argv[1:], open("arguments-" + os.environ["GROUP_RANK"], "w"))
        dist.destroy_process_group()
    """
    loopback = "lo" if sys.platform == "linux" else "lo0"
    run.script(
        source, launcher="torchrun", nodes=2, args=awkward, env={"odd.name": "$$", "GLOO_SOCKET_IFNAME": loopback}
    )
    nodes = [run.start(node, {"PET_NNODES": "9", "PET_STANDALONE": "1"}) for node in range(2)]
    assert [node.wait() for node in nodes] == [0, 0], run.log()
    assert is_completed(run.records())
    assert run.read("arguments-1") == awkward
    assert any(line.startswith("[3, ") and line.endswith('"9", "$$"]') for line in run.lines(1))


def test_a_failure_names_the_rank_although_its_peer_ignores_sigterm(run):
    source = """
        if os.environ["RANK"] == "0":
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            print("healthy")
            open("ready", "w")
            time.sleep(600)
        while not os.path.exists("ready"):
            time.sleep(0.01)
        print("out of luck")
        sys.exit(7)
    """
    assert run.script(source, launcher="torchrun", processes_per_node=2, stop_grace_seconds=0.2).finish() == 7
    record = run.record()
    assert (record.rank, record.error, record.last_lines) == (1, "rank 1 exited with code 7", ("out of luck",))
    assert "[rank 0] healthy" in run.lines()


def test_torchrun_s_own_failure_is_reported(run):
    package = run.folder / "torch" / "distributed"
    package.mkdir(parents=True)
    (package.parent / "__init__.py").touch()
    (package / "run.py").write_text("raise SystemExit('address already in use')")
    assert run.script("", launcher="torchrun", workdir=str(run.folder)).finish() == 1
    assert (run.record().error, run.record().last_lines) == ("torchrun exited with code 1", ("address already in use",))


def test_missing_torch_is_explained(run):
    python = run.folder / "bare-python"
    python.write_text(f'#!/bin/sh\nexec "{sys.executable}" -I -S "$@"')
    python.chmod(0o755)
    assert run.script("", launcher="torchrun", python=str(python)).finish() == 1
    assert "the torchrun launcher needs torch" in run.record().error
