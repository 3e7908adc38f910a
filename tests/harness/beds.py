from tests.harness.local_bed import LocalBed

BEDS = {"local": LocalBed}
