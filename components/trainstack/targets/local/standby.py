"""The process that has a copy of the dispatcher's environments, and starts another dispatcher if that one is killed.

It is run as a plain script, and imports next to nothing, so that it is small. Its standard input is a socket to the
dispatcher, and each line on that is one of these:

    keep KEY TEXT   an environment, which is handed to the next dispatcher as it is
    drop KEY        no job needs that one any more
    end             from the dispatcher: it has finished. From us: that was the last environment
"""

import _socket  # `socket` would take 2 MB more.
import os
import sys


def _follow(dispatcher: int, kept: dict[bytes, bytes]) -> bool:
    """Returns when the dispatcher has gone, and says whether it was killed."""
    with open(dispatcher, "rb") as lines:
        try:
            for line in lines:
                if line == b"end\n":
                    return False
                if line.endswith(b"\n"):
                    verb, key, *_ = line.split(maxsplit=2)
                    if verb == b"keep":
                        kept[key] = line
                    else:
                        kept.pop(key, None)
        except ConnectionError:
            pass
    return True


def _start_dispatcher(kept: dict[bytes, bytes]) -> int | None:
    """Returns the socket to it, or None if it cannot be started."""
    ours, theirs = (end.detach() for end in _socket.socketpair())
    words = [sys.executable, "-m", "trainstack.targets.local.dispatcher", *sys.argv[1:]]
    redirection = [(os.POSIX_SPAWN_DUP2, theirs, 0)]
    child = os.posix_spawn(sys.executable, words, os.environ, file_actions=redirection, setpgroup=0)
    os.close(theirs)
    if os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) > 0:
        return None
    try:
        with open(ours, "wb", closefd=False) as lines:
            lines.writelines([*kept.values(), b"end\n"])
    except ConnectionError:
        pass  # It has been killed already, which following it will show.
    return ours


def main() -> None:
    if os.fork():
        os._exit(0)
    kept: dict[bytes, bytes] = {}
    dispatcher: int | None = os.dup(0)
    while dispatcher is not None and _follow(dispatcher, kept):
        dispatcher = _start_dispatcher(kept)


if __name__ == "__main__":
    main()
