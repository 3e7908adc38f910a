import re


def test_doctor_tells_a_healthy_scheduler_from_one_that_does_not_answer(project, bed):
    project.write({"a": {"command": ["true"]}})
    project.up()
    healthy = project.trainstack("doctor")
    assert re.search(r"^ok +scheduler ", healthy, re.M) and re.search(r"^ok +state +1 run", healthy, re.M), healthy
    with bed.unreachable():
        sick = project.trainstack("doctor", ok=False)
    assert re.search(r"^FAILED +(scheduler|state) .*(does not answer|cannot be seen)", sick, re.M), sick
    assert re.search(r"^ok +stack file ", sick, re.M), sick
