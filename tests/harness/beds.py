from tests.harness.airflow_bed import AirflowBed
from tests.harness.kubernetes_bed import KubeflowBed, VolcanoBed
from tests.harness.local_bed import LocalBed
from tests.harness.slurm_bed import SlurmBed
from tests.harness.volcengine_bed import VolcengineBed

BEDS = {
    "local": LocalBed,
    "kubeflow": KubeflowBed,
    "volcano": VolcanoBed,
    "volcengine": VolcengineBed,
    "slurm": SlurmBed,
    "airflow": AirflowBed,
}
