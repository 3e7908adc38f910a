"""Objects as pulumi-kubernetes resources.

Its Python classes are not used: they take a second to import, and cannot express an object without a `spec`.
"""

import functools
import os
from collections.abc import Mapping
from importlib import metadata
from typing import Any

import pulumi

from trainstack.common.errors import Problem, missing_extra
from trainstack.common.files import absolute
from trainstack.common.names import resource_name
from trainstack.components.component import Part
from trainstack.components.reporting import report
from trainstack.targets.kubernetes.settings import Cluster


@functools.cache
def _version() -> str:
    return metadata.version("pulumi-kubernetes")


def provider(component: Part[Any]) -> pulumi.ProviderResource:
    cluster = component.target
    assert isinstance(cluster, Cluster)

    def declare(name: str) -> pulumi.ProviderResource:
        try:
            version = _version()
        except metadata.PackageNotFoundError:
            report([Problem(("target", "kind"), str(missing_extra("this target", cluster.kind)), cluster.kind)])
        path = cluster.kubeconfig
        if path and not path.startswith(("/", "~")):  # Relative, so that it is the same in every checkout.
            path = os.path.relpath(absolute(path, component.deployment.planner.scope.root))
        settings = {
            "kubeconfig": path,
            "context": cluster.context,
            # Lets the next `up` adopt what a killed one created, and a claim that `destroy` has kept.
            "upsertExistingObjects": "true",
            "enableSecretMutable": "true",
            # Else a change of context replaces every object, which would start each job again.
            "clusterIdentifier": "trainstack",
        }
        options = pulumi.ResourceOptions(version=version, depends_on=[component.deployment.ledger.resource])
        return pulumi.ProviderResource("kubernetes", name, settings, options)

    return component.once_per_site("kubernetes", "cluster", declare)


def declare(
    component: Part[Any], name: str, document: Mapping[str, Any], options: pulumi.ResourceOptions
) -> pulumi.CustomResource:
    """The values of `document` may be Outputs, except its `apiVersion` and `kind`."""
    group = document["apiVersion"] if "/" in document["apiVersion"] else f"core/{document['apiVersion']}"
    options = pulumi.ResourceOptions.merge(options, pulumi.ResourceOptions(provider=provider(component)))
    return pulumi.CustomResource(f"kubernetes:{group}:{document['kind']}", resource_name(name), dict(document), options)


def declare_shared(
    component: Part[Any], name: str, document: Mapping[str, Any], *after: pulumi.Resource, **options: Any
) -> pulumi.CustomResource:
    """An object that belongs to the stack rather than to one component."""
    shared = pulumi.ResourceOptions(depends_on=[component.deployment.ledger.resource, *after], **options)
    return component.once_per_site(document["kind"], name, lambda unique: declare(component, unique, document, shared))
