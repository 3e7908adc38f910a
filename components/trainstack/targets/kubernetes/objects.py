"""The objects of one generation of a job that are the same under every controller."""

import base64
import copy
import hashlib
import json
from dataclasses import dataclass

from trainstack.archives.runtime import runtime_zip
from trainstack.targets.kubernetes.names import (
    CONTAINER,
    FINGERPRINT,
    JOB,
    LEDGER,
    MANAGED,
    RUN,
    STACK,
    USES,
    Object,
    metadata,
)

# With Pulumi's default, foreground, Trainer makes the JobSet again while it is being deleted, and new pods start.
BACKGROUND = {"pulumi.com/deletionPropagationPolicy": "background"}


@dataclass(frozen=True)
class Generation:
    request: Object
    name: str
    output: str
    launcher: str
    """The name of the ConfigMap with our runtime."""
    ledger: str = ""

    def metadata(self, labels: Object | None = None, annotations: Object | None = None) -> Object:
        marks = {JOB: self.name, FINGERPRINT: self.request["manifest"]["fingerprint"], LEDGER: self.ledger}
        own = self.request["labels"] | {key: value for key, value in marks.items() if value} | (labels or {})
        return metadata(self.name, self.request["namespace"], own, **self.request["annotations"] | (annotations or {}))

    def config_map(self) -> Object:
        manifest = json.dumps(self.request["manifest"] | {"output": self.output}, indent=1)
        uses = [self.launcher, *([self.request["code"]["address"]] if self.request["code"] else [])]
        described = self.metadata(annotations={USES: json.dumps(uses)})
        return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": described, "data": {"manifest.json": manifest}}

    def pod_template(self, variables: list[Object]) -> Object:
        """`variables` give the pod its rank and its try, as the controller provides them."""
        pod, code = copy.deepcopy(self.request["pod"]), self.request["code"]
        names = [self.name, self.launcher, *([code["address"]] if code and not code["in_store"] else [])]
        files = {"name": "trainstack", "projected": {"sources": [{"configMap": {"name": name}} for name in names]}}
        pod["volumes"] = [*pod.get("volumes", []), files]
        container(pod)["env"] = [*container(pod).get("env", []), *variables]
        ours = {key: self.request["labels"][key] for key in (STACK, RUN)} | {JOB: self.name}
        labels = self.request["pod_labels"] | MANAGED | ours
        return {"metadata": {"labels": labels, "annotations": self.request["pod_annotations"]}, "spec": pod}


def container(pod: Object) -> Object:
    found: Object = next(each for each in pod["containers"] if each["name"] == CONTAINER)
    return found


def from_annotation(variable: str, annotation: str) -> Object:
    return {"name": variable, "valueFrom": {"fieldRef": {"fieldPath": f"metadata.annotations['{annotation}']"}}}


def launcher_name(stack_id: str) -> str:
    return f"{stack_id}-launcher-{hashlib.sha256(runtime_zip()).hexdigest()[:10]}"


def encoded(content: bytes) -> str:
    return base64.b64encode(content).decode()


def file_map(name: object, namespace: str, stack_label: str, file: str, content: object) -> Object:
    """A ConfigMap that jobs share. Its name follows from its content."""
    described = metadata("", namespace, {STACK: stack_label}) | {"name": name}
    return {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": described,
        "immutable": True,
        "binaryData": {file: content},
    }
