"""Fits the memory estimate's constants, and measures its error on each model size when that is left out of the fit.

    python -m benchmarks.memory ultrascale_playbook_runs.csv

docs/memory.md says where the runs come from.
"""

import argparse
import csv
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np

from trainstack.planning.llama import LlamaRun, Shape
from trainstack.planning.memory import HIGH, LOW, footprints, peak_gib
from trainstack.planning.memory.footprint import GIB, Constants
from trainstack.spec.llama import Parallel

_ROUNDS = 100
# Runs stray further above the usual figure than below it, and a low estimate costs more than a high one.
_QUANTILE = 0.6


@dataclass(frozen=True)
class Measurement:
    model: str
    run: LlamaRun
    gib: float


@dataclass(frozen=True)
class Score:
    runs: int
    median_error: float
    below: float
    """The share of runs that took less than the low estimate."""
    above: float

    @property
    def inside(self) -> float:
        return 1 - self.below - self.above


def read(path: Path) -> list[Measurement]:
    with path.open(newline="") as file:
        return [Measurement(row["model"], _run(row), float(row["memory_gib"])) for row in csv.DictReader(file)]


def _run(row: dict[str, str]) -> LlamaRun:
    shape = Shape(**{field.name: int(row[field.name]) for field in fields(Shape)})
    parallel = Parallel.model_validate({key: int(row[key]) for key in ("dp", "tp", "pp", "zero")})
    return LlamaRun(shape, int(row["seq"]), int(row["mbs"]), int(row["grad_acc"]), 1, parallel)


def fit(measurements: list[Measurement]) -> Constants:
    """Quantile regression of relative errors, by reweighted least squares. It starts from ones, not from `FITTED`."""
    # By run, first or last stage, and term, as shares of what was measured.
    terms = np.array([np.array(footprints(each.run))[[0, -1]] / (each.gib * GIB) for each in measurements])
    factors = np.ones(terms.shape[-1])
    for _ in range(_ROUNDS):
        fullest = terms[np.arange(len(terms)), (terms @ factors).argmax(axis=1)]
        errors = fullest @ factors - 1
        weights = np.sqrt(np.where(errors < 0, _QUANTILE, 1 - _QUANTILE) / np.maximum(abs(errors), 1e-3))
        factors[1:] = np.linalg.lstsq(fullest[:, 1:] * weights[:, None], (1 - fullest[:, 0]) * weights, rcond=None)[0]
    return Constants(*(round(float(factor), 2) for factor in factors[1:]))


def ratios(measurements: list[Measurement], constants: Constants) -> list[float]:
    """Measured over expected."""
    return [each.gib / peak_gib(each.run, constants) for each in measurements]


def score(found: list[float]) -> Score:
    ratio = np.array(found)
    errors = abs(1 / ratio - 1)
    return Score(len(found), float(np.median(errors)), float(np.mean(ratio < LOW)), float(np.mean(ratio > HIGH)))


def left_out(measurements: list[Measurement]) -> dict[str, Score]:
    """Each model size under the constants that the others give, and all those predictions together."""
    found = {}
    for model in dict.fromkeys(each.model for each in measurements):
        constants = fit([each for each in measurements if each.model != model])
        found[model] = ratios([each for each in measurements if each.model == model], constants)
    found["Each in turn"] = [ratio for part in found.values() for ratio in part]
    return {name: score(part) for name, part in found.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("csv", type=Path, help="the measured runs")
    if not (path := parser.parse_args().csv).is_file():
        parser.error(f"there is no file {path}.")
    measurements = read(path)
    constants = fit(measurements)
    rows = left_out(measurements) | {"None": score(ratios(measurements, constants))}
    print(f"{constants}\n\n| Left out | Runs | Median error | In the range | Below | Above |\n|---|{'---:|' * 5}")
    for name, found in rows.items():
        shares = (found.median_error, found.inside, found.below, found.above)
        print(f"| {name} | {found.runs:,} | {' | '.join(f'{share:.1%}' for share in shares)} |")


if __name__ == "__main__":
    main()
