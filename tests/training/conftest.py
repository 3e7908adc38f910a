from tests.harness.trainer import folder, new_folder, offline, one_thread  # noqa: F401
