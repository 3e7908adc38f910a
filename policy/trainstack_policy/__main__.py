"""`python -m trainstack_policy FILE`: checks a limits file, and exits with 1 if it has a fault.

`trainstack doctor` runs this as a program, because the pack imports trainstack and so trainstack may not import it.
"""

import argparse
from pathlib import Path

from trainstack.common.errors import TrainstackError, raise_errors
from trainstack_policy.evaluator import RULES
from trainstack_policy.limits import file_problems

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m trainstack_policy", description="Checks a limits file.")
    parser.add_argument("file", metavar="FILE")
    file = parser.parse_args().file
    try:
        raise_errors(file_problems(Path(file).read_bytes(), RULES), file)
    except (TrainstackError, OSError) as error:
        raise SystemExit(f"error: {error}") from None
