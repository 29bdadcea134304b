"""Stands in for nvidia-container-runtime, which edits a container's configuration before runc creates it.

It follows nvidia-container-toolkit 1.20: internal/modifier/{mode,cdi,csv}.go, pkg/nvcdi/{lib-nvml,lib-csv}.go.
Its arguments are a file with the CDI specification of the cards as they are now, and then runc's.
"""

import json
import re
import sys
from pathlib import Path

import yaml

AUTOMATIC = 'failed to create the automatic CDI modifier: failed to generate CDI spec for mode "auto"'


class RefusalError(Exception):
    pass


def specifications(mode, names, present):
    if mode == "cdi":
        files = [*Path("/etc/cdi").glob("*.yaml"), *Path("/var/run/cdi").glob("*.yaml")]
        return [yaml.safe_load(file.read_text()) for file in files]
    known = [device["name"] for device in present["devices"]]
    if mode == "csv" and "1" not in known and names not in (["0"], ["all"]):
        raise RefusalError(f"{AUTOMATIC}: unsupported device id: {names[0]}")
    if not set(names) <= set(known):
        raise RefusalError(f"{AUTOMATIC}: failed to get device handle from UUID: Not Found")
    return [present]


def edit(config, present):
    env = dict(each.split("=", 1) for each in config["process"]["env"])
    if (wanted := env.get("NVIDIA_VISIBLE_DEVICES", "void")) in ("", "void"):
        return
    mode = re.search(r'(?m)^mode = "(.*)"', Path("/etc/nvidia-container-runtime/config.toml").read_text())[1]
    specs = specifications(mode, wanted.split(","), present)
    devices = {device["name"]: device["containerEdits"] for spec in specs for device in spec["devices"]}
    for name in wanted.split(","):
        if name not in devices:
            raise RefusalError(f"failed to inject CDI devices: unresolvable CDI devices nvidia.com/gpu={name}")
        config["process"]["env"] += devices[name]["env"]
        for node in devices[name]["deviceNodes"]:
            others = [each for each in config["linux"].get("devices", ()) if each["path"] != node["path"]]
            numbers = {key: node[key] for key in ("type", "major", "minor")}
            config["linux"]["devices"] = [*others, {"path": node["path"], "fileMode": 0o666, **numbers}]
            config["linux"]["resources"]["devices"].append({"allow": True, "access": "rwm", **numbers})
    hooks = config.setdefault("hooks", {})
    kept = [hook for hook in hooks.get("prestart", ()) if not hook["path"].endswith("nvidia-container-runtime-hook")]
    hooks["prestart"] = kept + present["containerEdits"]["hooks"]


def main(present, *arguments):
    file = Path(arguments[arguments.index("--bundle") + 1], "config.json")
    config = json.loads(file.read_text())
    try:
        edit(config, json.loads(Path(present).read_text()))
    except RefusalError as error:  # containerd reports the last error in the runtime's log.
        Path(arguments[arguments.index("--log") + 1]).write_text(json.dumps({"level": "error", "msg": str(error)}))
        sys.exit(1)
    file.write_text(json.dumps(config, separators=(",", ":")))


if __name__ == "__main__":
    main(*sys.argv[1:])
