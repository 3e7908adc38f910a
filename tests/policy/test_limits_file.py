"""Limits files as people write them."""

import pytest

from trainstack_policy.evaluator import RULES
from trainstack_policy.limits import file_problems, for_stack

CLEAN = '{\n"gpu-quota": {"max_gpus_per_stack": 16}\n}'


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("16", "1.6e1"),
        '{"all": "advisory", "gpu-quota": {"enforcementLevel": "mandatory", "queues": {"训练": {}}}}',
        "",
    ],
)
def test_what_pulumi_reads_is_let_through(text):
    assert file_problems(text.encode(), RULES) == []


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.encode("utf-8-sig"), "byte-order mark. Save it as UTF-8 without one"),
        (CLEAN.encode("utf-16"), "byte-order mark"),
        ('{"é": 1}'.encode("cp1252"), "not UTF-8"),
        (CLEAN.replace("16", "16,"), "no comma before a closing bracket"),
        (CLEAN.replace("16}", "16} // ours"), "line 2: "),
        ("gpu-quota:\n  max_gpus_per_stack: 16", "Write JSON"),
        (CLEAN.replace("16}", '16}, "gpu-quota": {}'), "`gpu-quota` is there twice"),
        (CLEAN.replace("16", '"16"'), 'max_gpus_per_stack = "16": expected a whole number, without quotes'),
        (CLEAN.replace("16", "1.5"), "expected a whole number"),
        (CLEAN.replace("16", "null"), "this is empty"),
        (CLEAN.replace("16", "-1"), "For no limit, leave the key out"),
        (CLEAN.replace("max_gpus_per_stack", "maxGpusPerStack"), "Did you mean `max_gpus_per_stack`?"),
        ('{"gpu-quota": "Mandatory"}', "Did you mean `mandatory`?"),
        ('{"gpu-quota": {"enforcement_level": "advisory"}}', "Did you mean `enforcementLevel`?"),
        ('{"gpu-quota": {"enabled": "yes"}}', "expected true or false"),
        ('{"allowed-images": {"registries": "a.example.com"}}', "expected a list"),
        ('{"time-limit-required": {"max_time_limit": 12}}', "Write it with units"),
        ('{"all": {"max_gpus_per_stack": 1}}', "all.max_gpus_per_stack: unknown key"),
        ("[]", "expected keys with values"),
    ],
)
def test_each_mistake_is_named(content, message):
    (problem,) = file_problems(content if isinstance(content, bytes) else content.encode(), RULES)
    assert message in str(problem)


def test_a_stack_overrides_a_gpu_type_in_any_case():
    limits = {"gpu_types": {"H100": {"a": 1, "b": 1}}, "stacks": {"big": {"gpu_types": {"h100": {"a": 2}}}}}
    assert for_stack(limits, "p", "big") == {"gpu_types": {"H100": {"a": 2, "b": 1}}}
