import shutil
import subprocess

import pytest

from trainstack_trainer.node.setup_lines import with_checked_lists, with_reusable_venvs

FAILING = [
    "cd tools && echo made",
    "cd tools && echo made  # it's a && b; c",
    "cd tools && echo made; echo more",
    "cd . &&\n  cd tools \\\n  && echo made",
    "[ -d / ] && cd tools && echo made",
    "cd tools && [ -f .env ] && . .env",
    "if true; then\n  cd tools && echo made\nfi",
    "for x in a; do cd tools && echo made; done",
    "f() { cd tools && echo made; echo more; }; f",
    "cd tools && { echo a; echo b; }",
    "cd tools && for x in a b\ndo echo done; done",
    "cd tools && case a in\na) echo a;;\nesac",
    "case a in a) cd tools && echo made;; esac",
    "cd tools && cat <<END\nit's\nEND",
    "echo $((1 << 2)) ${#PWD}\ncd tools >/dev/null && echo made 2>&1 |\n cat",
]
UNCHANGED = [
    "[ -f .env ] && . .env",
    "test -f .env && . .env",
    "command -v no-such-tool >/dev/null && no-such-tool",
    "echo a | grep -q b && echo found",
    "no-such-tool >/dev/null 2>&1 && echo found",
    'FLAG=false; "$FLAG" && echo on',
    "cd / && [ -f .env ] && . .env",
    "cd tools && echo made || echo skipped",
    "set +e\ncd tools && echo made\necho $?",
    "if cd tools && echo made; then echo yes; else echo no; fi",
    "while cd tools && echo made\ndo echo again; done",
    "f() { cd tools && echo made; }; f || echo no",
    "cd tools && echo made &\nwait",
    "cat <<'END'\ncd tools && echo made\nEND",
    'echo \'a && b\' "$(echo "a && b; c")" `cd / && pwd` a\\&\\&b',
    "cd / && export A=1 && echo $A\necho $LINENO $PWD",
    "if [ -d tools ] && cd tools && ls; then echo yes; else echo no; fi",
    "i=0; while [ $i -lt 2 ] && i=$((i + 1)) && echo $i; do [ $((j += 1)) -lt 5 ]; done",
    "f() { [ -f .env ] && . .env; echo more; }; f",
    "f() {\n[ -d tools ] && cd tools && ls\n}\nf || echo no",
    "has() { command -v $1; }\nhas no-such-tool && echo found",
    "cd tools && echo made || :\nif cd tools && :; then :; fi\ncd / && [ -f .env ] && . .env",
    "LC_ALL=C /bin/grep -q a /dev/null && echo found",
    "python3 -c 'import no_such_module' && echo found",
    "mkdir . && echo made",
    "git clone -q no-such-repository . && echo cloned",
    "for x in a; do [ -d $x ] && echo $x; done && echo after",
    "cd / && { [ -f .env ] && . .env; }",
    "case a in (a) cd / && pwd;; esac; case a in\n(a) cd / && pwd;; esac",
]
BASH_ONLY = [
    "[[ -f a && -f b ]] && echo both",
    "(( 1 > 2 )) && echo more",
    "cd / && a=(1 2) && cat <<< ${a[1]} &>/dev/null",
    "function f { [ -f .env ] && . .env; echo more; }; f",
    "f() {\ncd / && pwd\n}\nexport -f f; bash -ec f",
    "[ -d / ] && : / && cd $_ && pwd | cat; echo ${PIPESTATUS[@]}",
    "cd / && time for x in a; do echo $x; done",
]


def outcome(shell, script, folder):
    done = subprocess.run([shutil.which(shell), "-ec", script], cwd=folder, capture_output=True, text=True)
    return done.returncode, done.stdout


@pytest.mark.parametrize("shell", ["bash", "sh"])
def test_a_list_that_fails_ends_the_script(shell, tmp_path):
    for line in FAILING:
        script = f"{line}\necho went on\n"
        code, printed = outcome(shell, with_checked_lists(script), tmp_path)
        assert code and "went on" not in printed, line
    (tmp_path / "tools").mkdir()
    for line in FAILING:
        script = f"{line}\necho went on\n"
        assert outcome(shell, with_checked_lists(script), tmp_path) == (0, outcome(shell, script, tmp_path)[1]), line


@pytest.mark.parametrize(("shell", "lines"), [("bash", UNCHANGED + BASH_ONLY), ("sh", UNCHANGED)])
def test_conditions_and_text_are_left_as_they_are(shell, lines, tmp_path):
    for line in lines:
        script = f"{line}\necho went on\n"
        assert outcome(shell, with_checked_lists(script), tmp_path) == (0, outcome(shell, script, tmp_path)[1]), line


def test_only_a_plain_uv_venv_is_told_to_keep_what_exists():
    assert with_reusable_venvs("cd a && uv venv -q .venv\n") == "cd a && uv venv --allow-existing -q .venv\n"
    for script in ("uv venv --clear\n", "uv venv .venv -qc\n", "echo 'uv venv'\n", "uv venv || echo there\n"):
        assert with_reusable_venvs(script) == script
