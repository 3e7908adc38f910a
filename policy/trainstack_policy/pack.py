"""The rules as a pack of `pulumi-policy`.

All are resource policies. A stack policy runs after the resources exist, which is too late under `--skip-preview`.
"""

import threading
from typing import Any

import grpc
from pulumi.runtime import proto
from pulumi_policy import EnforcementLevel, PolicyConfigSchema, PolicyPack, ResourceValidationPolicy, policy

from trainstack.common.errors import Problem, SpecError
from trainstack.provider.wire import decode, reveal
from trainstack_policy.evaluator import RULES, Evaluator, is_relevant
from trainstack_policy.limits import file_problems, on_the_command_line, problems
from trainstack_policy.rule import Rule

_found = threading.local()


class _Servicer(policy._PolicyAnalyzerServicer):
    """The library decodes each resource once for every rule, and makes an unknown value a mere advisory.

    So we read a resource once ourselves, and call on the library only when there is something to report.
    """

    _config: dict[str, Any] = {}  # noqa: RUF012 - replaced, never changed
    _evaluator: Evaluator | None = None
    _lock = threading.Lock()

    def GetAnalyzerInfo(self, request: Any, context: Any) -> Any:
        _refuse(file_problems(on_the_command_line(), RULES), context)
        return super().GetAnalyzerInfo(request, context)  # type: ignore[no-untyped-call]

    def Configure(self, request: Any, context: Any) -> Any:
        self._config = {name: decode(each.properties) for name, each in request.policyConfig.items()}
        _refuse(problems(self._config, RULES), context)
        return super().Configure(request, context)  # type: ignore[no-untyped-call]

    def Analyze(self, request: Any, context: Any) -> Any:
        if not is_relevant(request.type):
            return proto.AnalyzeResponse()
        with self._lock:
            if self._evaluator is None:
                stack, project = request.urn.removeprefix("urn:pulumi:").split("::")[:2]
                self._evaluator = Evaluator(self._config, project, stack)
            inputs = reveal(decode(request.properties))
            _found.by_rule = self._evaluator.violations(request.urn, request.type, request.name, inputs)
        if not _found.by_rule:
            return proto.AnalyzeResponse()
        request.ClearField("properties")
        return super().Analyze(request, context)  # type: ignore[no-untyped-call]

    def Remediate(self, request: Any, context: Any) -> Any:
        return proto.RemediateResponse()


def _refuse(found: list[Problem], context: Any) -> None:
    if found:
        context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(SpecError(found[:10], "The limits file")))


def _policy(rule: Rule) -> ResourceValidationPolicy:
    def validate(_: Any, report: Any) -> None:
        if messages := _found.by_rule.get(rule.name):
            report("\n".join(messages))

    schema = PolicyConfigSchema(rule.schema())
    return ResourceValidationPolicy(rule.name, rule.description, validate, EnforcementLevel(rule.level), schema)


def serve() -> None:
    policy._PolicyAnalyzerServicer = _Servicer  # type: ignore[misc]
    PolicyPack("trainstack", [_policy(rule) for rule in RULES])
