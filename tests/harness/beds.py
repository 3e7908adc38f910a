from tests.harness.kubernetes_bed import KubeflowBed, VolcanoBed
from tests.harness.local_bed import LocalBed

BEDS = {"local": LocalBed, "kubeflow": KubeflowBed, "volcano": VolcanoBed}
