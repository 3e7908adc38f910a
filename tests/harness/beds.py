from tests.harness.kubernetes_bed import KubeflowBed
from tests.harness.local_bed import LocalBed

BEDS = {"local": LocalBed, "kubeflow": KubeflowBed}
