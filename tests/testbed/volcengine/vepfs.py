"""One vePFS file system, backed by a folder, and its filesets."""

import re
import secrets
import shutil
import time

from tests.testbed.volcengine.protocol import LETTERS, check, contains, find, now, page, required

TRANSITION_SECONDS = 0.3


class Vepfs:
    def __init__(self, folder):
        self.id, self.filesets = f"vepfs-cnbj{secrets.token_hex(6)}", {}
        self._folder, self._settles_at = folder, {}

    def directory(self, file_system, path=""):
        folder = find({self.id: self._folder}, file_system, "file system")
        check(".." not in path.split("/"), f"The path {path} leaves the file system")
        return folder / path.lstrip("/")

    def tick(self):
        for identifier, due in list(self._settles_at.items()):
            if time.monotonic() < due:
                continue
            del self._settles_at[identifier]
            fileset = self.filesets[identifier]
            if fileset["Status"] == "Deleting":
                # The real service may refuse a fileset that has files. This is the worse of the two possibilities.
                shutil.rmtree(self.directory(self.id, fileset["FilesetPath"]), ignore_errors=True)
                del self.filesets[identifier]
            else:
                fileset["Status"] = "Running"

    def _begin(self, fileset, status):
        fileset["Status"] = status
        self._settles_at[fileset["FilesetId"]] = time.monotonic() + TRANSITION_SECONDS

    def _running(self, body):
        self.directory(body["FileSystemId"])
        fileset = find(self.filesets, body["FilesetId"], "fileset")
        check(fileset["Status"] == "Running", f"The fileset is {fileset['Status']}", "InvalidState")
        return fileset

    def create(self, body):
        name, path = body["FilesetName"], body["FilesetPath"]
        directory = self.directory(body["FileSystemId"], path)
        check(
            re.fullmatch(f"[{LETTERS}][{LETTERS}0-9_-]{{0,127}}", name),
            "FilesetName takes a letter, then up to 127 letters, digits, - and _",
        )
        check(
            re.fullmatch(r"/((?!\./)[^/]+/){1,8}", path) and len(path) <= 255,
            "FilesetPath starts and ends with /, and has at most 8 levels and 255 characters",
        )
        check(directory.parent.is_dir(), f"The parent of {path} does not exist")
        check(not directory.is_file(), f"{path} is a file")
        for key in ("FilesetName", "FilesetPath"):
            taken = any(other[key] == body[key] for other in self.filesets.values())
            check(not taken, f"A fileset with the {key} {body[key]} already exists", "ResourceInUse")
        directory.mkdir(exist_ok=True)
        fileset = body | {"FilesetId": f"fset-{secrets.token_hex(4)}", "CreateTime": now()}
        fileset |= dict.fromkeys(["CapacityLimit", "CapacityUsed", "FileLimit", "FileUsed"], 0)
        self._begin(fileset, "Creating")
        self.filesets[fileset["FilesetId"]] = fileset
        return {"FilesetId": fileset["FilesetId"]}

    def set_quota(self, body):
        fileset = self._running(body)
        for key in ("CapacityLimit", "FileLimit"):
            check(body.get(key, 0) >= 0, f"{key} cannot be negative")
        fileset.update(body)
        self._begin(fileset, "Updating")
        return {}

    def delete(self, body):
        self._begin(self._running(body), "Deleting")
        return {}

    def describe(self, body):
        self.directory(body["FileSystemId"])
        found = list(self.filesets.values())
        for wanted in body.get("Filters", []):
            key, value = required(wanted, "Key", "Filters."), required(wanted, "Value", "Filters.")
            if key in ("FilesetName", "FilesetPath"):
                found = [each for each in found if contains(each[key], value)]
            else:
                found = [each for each in found if each[key] in value.split(",")]
        order = body.get("OrderBy", "CreateTimeDesc")
        if order.startswith("Name"):
            found.sort(key=lambda each: each["FilesetName"])
        return page(found, body | {"SortOrder": "Ascend" if order.endswith("Asc") else "Descend"}, "Filesets")
